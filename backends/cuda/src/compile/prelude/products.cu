// Matrix products. Each is told how to find its operands, so that a convolution is one too.

// One tile of a matrix product, by 256 threads that each sum SPAN by SPAN results. Neighbouring threads read along the
// depth of a side whose flag is set, and otherwise across them.
template <class S, int SPAN, bool LEFT_ALONG, bool RIGHT_ALONG, class I, class Left, class Right, class Store>
__device__ inline void multiply_tile(I rows, I depth, I columns, Left left, Right right, Store store) {
    constexpr int TILE = 16 * SPAN, DEPTH = 128 / SPAN;
    __shared__ S lefts[DEPTH][TILE + 1];
    __shared__ S rights[DEPTH][TILE + 1];
    const I across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE, tile = blockIdx.x;
    const I batch = tile / across / down, top = tile / across % down * TILE, side = tile % across * TILE;
    const int x = threadIdx.x % 16, y = threadIdx.x / 16;
    S sums[SPAN][SPAN] = {};
    for (I first = 0; first < depth; first += DEPTH) {
        // Unrolled whole, every pass keeps its addresses in registers, and a convolution's then spill.
#pragma unroll 4
        for (int pass = 0; pass < TILE * DEPTH / 256; ++pass) {
            const int at = pass * 256 + threadIdx.x;
            const int row = LEFT_ALONG ? at / DEPTH : at % TILE, of_row = LEFT_ALONG ? at % DEPTH : at / TILE;
            const int column = RIGHT_ALONG ? at / DEPTH : at % TILE, of_column = RIGHT_ALONG ? at % DEPTH : at / TILE;
            lefts[of_row][row] = top + row < rows && first + of_row < depth ? left(batch, top + row, first + of_row) : S(0);
            rights[of_column][column] =
                side + column < columns && first + of_column < depth ? right(batch, first + of_column, side + column) : S(0);
        }
        __syncthreads();
        const int chunk = depth - first < DEPTH ? depth - first : DEPTH;
#pragma unroll 8
        for (int term = 0; term < chunk; ++term) {
#pragma unroll
            for (int at = 0; at < SPAN * SPAN; ++at) {
                S& sum = sums[at / SPAN][at % SPAN];
                sum = multiply_add(lefts[term][at / SPAN * 16 + y], rights[term][at % SPAN * 16 + x], sum);
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int at = 0; at < SPAN * SPAN; ++at) {
        const I row = top + at / SPAN * 16 + y, column = side + at % SPAN * 16 + x;
        if (row < rows && column < columns) store(batch, row, column, sums[at / SPAN][at % SPAN]);
    }
}

// The same on tensor cores, for a tile of 32 or 64 rows and columns.
template <int FORMAT, int TILE, bool LEFT_ALONG, bool RIGHT_ALONG, class I, class Left, class Right, class Store>
__device__ inline void multiply_tile_of_words(I rows, I depth, I columns, Left left, Right right, Store store) {
    constexpr int BANDS = TILE / 16, PIECES = TILE * BANDS / 64, WORDS = 32;
    __shared__ unsigned lefts[TILE][WORDS + SKEW];
    __shared__ unsigned rights[TILE][WORDS + SKEW];
    const I across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE, tile = blockIdx.x;
    const I batch = tile / across / down, top = tile / across % down * TILE, side = tile % across * TILE;
    const int own_row = threadIdx.x / 32 % BANDS * 16, own_column = threadIdx.x / 32 / BANDS * PIECES * 8;
    float sums[PIECES][4] = {};
    for (I first = 0; first < depth; first += WORDS * PER_WORD<FORMAT>) {
        stage<FORMAT, 256, LEFT_ALONG>(lefts, [&](int row, int term) {
            return top + row < rows && first + term < depth ? left(batch, top + row, first + term) : 0.0f;
        });
        stage<FORMAT, 256, RIGHT_ALONG>(rights, [&](int column, int term) {
            return side + column < columns && first + term < depth ? right(batch, first + term, side + column) : 0.0f;
        });
        __syncthreads();
#pragma unroll
        for (int at = 0; at < WORDS / 8 * PIECES; ++at) {
            const int word = at / PIECES * 8, piece = at % PIECES;
            multiply_words<FORMAT>(sums[piece], lefts + own_row, word, rights + own_column + piece * 8, word);
        }
        __syncthreads();
    }
#pragma unroll
    for (int at = 0; at < PIECES * 4; ++at) {
        const I row = top + own_row + row_of_sum(at % 4), column = side + own_column + at / 4 * 8 + column_of_sum(at % 4);
        if (row < rows && column < columns) store(batch, row, column, sums[at / 4][at % 4]);
    }
}

template <class T> __device__ inline Pack<float, 8> widened(Pack<T, 8> pack) {
    Pack<float, 8> floats;
#pragma unroll
    for (int at = 0; at < 8; ++at) floats.at[at] = pack.at[at];
    return floats;
}

// A product of at most ROWS rows, which is bound by reading the weight. Each of four warps reads its COLUMNS columns
// once, along the depth. `left(row, first)` and `right(column, first)` give eight terms.
template <int ROWS, int COLUMNS, class I, class Left, class Right, class Store>
__device__ inline void multiply_few_rows(I rows, I depth, I columns, Left left, Right right, Store store) {
    const I side = ((I)blockIdx.x * 4 + threadIdx.x / 32) * COLUMNS;
    float sums[ROWS][COLUMNS] = {};
#pragma unroll 2
    for (I first = threadIdx.x % 32 * 8; first < depth; first += 32 * 8) {
        Pack<float, 8> weights[COLUMNS];
#pragma unroll
        for (int column = 0; column < COLUMNS; ++column) weights[column] = right(smaller<I>(side + column, columns - 1), first);
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            if (row >= rows) break;
            const Pack<float, 8> terms = left(row, first);
#pragma unroll
            for (int at = 0; at < COLUMNS * 8; ++at) {
                sums[row][at / 8] = fmaf(terms.at[at % 8], weights[at / 8].at[at % 8], sums[row][at / 8]);
            }
        }
    }
#pragma unroll
    for (int at = 0; at < ROWS * COLUMNS; ++at) {
        const int row = at / COLUMNS, column = at % COLUMNS;
        const float sum = fold_warp(sums[row][column], BY(plus));
        if (threadIdx.x % 32 == at && row < rows && side + column < columns) store(0, row, side + column, sum);
    }
}
