// Attention. `reach(query)` is how many of the first keys a query sees. As in PyTorch, one that sees none gives zeros.

// What is taken from scores before they are exponentiated.
__device__ inline float shift_for(float greatest) { return greatest == -INF ? 0.0f : greatest; }

// Sixteen queries of one head, by 128 threads, against a tile of keys at a time. The warps share the keys for the
// scores, and the columns for the result. The softmax is kept as a running maximum and total, so no score is stored.
template <int FORMAT, int DEPTH, int WIDTH, class I, class Query, class Key, class Value, class Mask, class Reach, class Store>
__device__ inline void attend(I top, I queries, float scale, Query query, Key key, Value value, Mask mask, Reach reach, Store store) {
    constexpr int PER = PER_WORD<FORMAT>, KEYS = 32 * PER, WORDS = (DEPTH + 8 * PER - 1) / (8 * PER) * 8;
    // A wide head is taken in stretches of its depth and in strips of its columns, to fit the shared memory.
    constexpr int STRETCH = WORDS < 64 ? WORDS : 64, STRETCHES = (WORDS + STRETCH - 1) / STRETCH;
    constexpr int STRIP = WIDTH < 64 ? (WIDTH + 7) / 8 * 8 : 64, STRIPS = (WIDTH + STRIP - 1) / STRIP;
    __shared__ unsigned asked[16][STRETCHES * STRETCH + SKEW];
    __shared__ unsigned offered[KEYS][STRETCH + SKEW];
    __shared__ float scores[16][KEYS + 1];
    __shared__ unsigned weights[16][32 + SKEW];
    __shared__ unsigned held[STRIP][32 + SKEW];
    __shared__ float fadings[16];
    __shared__ float totals[16];
    stage<FORMAT, 128, true>(asked, [&](int row, int term) { return top + row < queries && term < DEPTH ? query(top + row, term) : 0.0f; });
    I keys = 0;
    for (I row = top; row < top + 16 && row < queries; ++row) keys = larger<I>(keys, reach(row));

    // Eight threads take the softmax of each row.
    const int warp = threadIdx.x / 32, own_row = threadIdx.x / 8, own_word = threadIdx.x % 8 * 4;
    const I own_reach = top + own_row < queries ? reach(top + own_row) : 0;
    float greatest = -INF, total = 0, sums[STRIPS][2][4] = {};
    for (I first = 0; first < keys; first += KEYS) {
        float products[PER][4] = {};
        for (int start = 0; start < STRETCHES * STRETCH; start += STRETCH) {
            __syncthreads();
            stage<FORMAT, 128, true>(offered, [&](int row, int term) {
                return first + row < keys && start * PER + term < DEPTH ? key(first + row, start * PER + term) : 0.0f;
            });
            __syncthreads();
            for (int word = 0; word < STRETCH; word += 8) {
#pragma unroll
                for (int piece = 0; piece < PER; ++piece) {
                    multiply_words<FORMAT>(products[piece], asked, start + word, offered + (warp * PER + piece) * 8, word);
                }
            }
        }
#pragma unroll
        for (int at = 0; at < PER * 4; ++at) {
            scores[row_of_sum(at % 4)][(warp * PER + at / 4) * 8 + column_of_sum(at % 4)] = products[at / 4][at % 4];
        }
        __syncthreads();

        float own[4 * PER], most = greatest;
#pragma unroll
        for (int at = 0; at < 4 * PER; ++at) {
            const int column = own_word * PER + at;
            own[at] = first + column < own_reach ? fmaf(scores[own_row][column], scale, mask(top + own_row, first + column)) : -INF;
            most = fmaxf(most, own[at]);
        }
        most = fold_warp<8>(most, BY(fmaxf));
        const float fading = expf(greatest - shift_for(most));
        float added = 0;
#pragma unroll
        for (int at = 0; at < 4 * PER; ++at) added += own[at] = expf(own[at] - shift_for(most));
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            weights[own_row][own_word + word] = word_of<FORMAT>([&](int part) { return own[word * PER + part]; });
        }
        greatest = most;
        total = fmaf(total, fading, fold_warp<8>(added, BY(plus)));
        if (own_word == 0) fadings[own_row] = fading;

#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) {
            if (strip > 0) __syncthreads();
            stage<FORMAT, 128, false>(held, [&](int column, int row) {
                return first + row < keys && strip * STRIP + column < WIDTH ? value(first + row, strip * STRIP + column) : 0.0f;
            });
            __syncthreads();
#pragma unroll
            for (int piece = 0; piece < 2; ++piece) {
                const int column = (piece * 4 + warp) * 8;
                if (column >= STRIP) break;
#pragma unroll
                for (int at = 0; at < 4; ++at) sums[strip][piece][at] *= fadings[row_of_sum(at)];
#pragma unroll 1
                for (int word = 0; word < 32; word += 8) multiply_words<FORMAT>(sums[strip][piece], weights, word, held + column, word);
            }
        }
    }
    if (own_word == 0) totals[own_row] = total;
    __syncthreads();
#pragma unroll
    for (int at = 0; at < STRIPS * 8; ++at) {
        const int row = row_of_sum(at % 4), column = at / 8 * STRIP + (at / 4 % 2 * 4 + warp) * 8 + column_of_sum(at % 4);
        if (top + row < queries && column < WIDTH) store(top + row, column, totals[row] == 0 ? 0.0f : sums[at / 8][at / 4 % 2][at % 4] / totals[row]);
    }
}

// One query against the 128 keys from `first` on, by 256 threads. It stores WIDTH weighted sums, and then the greatest
// score and the total weight. A chunk beyond the query's reach reads and stores nothing.
template <int DEPTH, int WIDTH, class I, class Query, class Key, class Value, class Mask, class Store>
__device__ inline void attend_to_chunk(I row, I first, I reach, float scale, Query query, Key key, Value value, Mask mask, Store store) {
    constexpr int KEYS = 16;
    __shared__ float greatest_of_warp[8];
    __shared__ float of_warp[8][WIDTH + 1];
    if (first >= reach) return;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const I start = first + warp * KEYS;
    float scores[KEYS] = {}, greatest = -INF;
#pragma unroll 1
    for (int term = lane; term < DEPTH; term += 32) {
        const float asked = query(row, term);
#pragma unroll
        for (int at = 0; at < KEYS; ++at) scores[at] = start + at < reach ? fmaf(asked, key(start + at, term), scores[at]) : 0.0f;
    }
#pragma unroll
    for (int at = 0; at < KEYS; ++at) {
        const float product = fold_warp(scores[at], BY(plus));
        scores[at] = start + at < reach ? fmaf(product, scale, mask(row, start + at)) : -INF;
        greatest = fmaxf(greatest, scores[at]);
    }
    if (lane == 0) greatest_of_warp[warp] = greatest;
    __syncthreads();
    for (int other = 0; other < 8; ++other) greatest = fmaxf(greatest, greatest_of_warp[other]);
    float total = 0;
#pragma unroll
    for (int at = 0; at < KEYS; ++at) total += scores[at] = expf(scores[at] - shift_for(greatest));
    if (lane == 0) of_warp[warp][WIDTH] = total;
#pragma unroll 1
    for (int column = lane; column < WIDTH; column += 32) {
        float sum = 0;
#pragma unroll
        for (int at = 0; at < KEYS; ++at) sum = start + at < reach ? fmaf(scores[at], value(start + at, column), sum) : sum;
        of_warp[warp][column] = sum;
    }
    __syncthreads();
    for (int column = threadIdx.x; column <= WIDTH; column += 256) {
        float sum = 0;
        for (int other = 0; other < 8; ++other) sum += of_warp[other][column];
        store(column < WIDTH ? column : WIDTH + 1, sum);
    }
    if (threadIdx.x == 0) store(WIDTH, greatest);
}

// One element of a query's result, from `stored(chunk, column)` of the chunks within its reach.
template <int WIDTH, class I, class Stored> __device__ inline float merge_chunks(I reach, I column, Stored stored) {
    const I chunks = (reach + 127) / 128;
    float greatest = -INF, total = 0, sum = 0;
    for (I chunk = 0; chunk < chunks; ++chunk) greatest = fmaxf(greatest, stored(chunk, WIDTH));
    for (I chunk = 0; chunk < chunks; ++chunk) {
        const float fading = expf(stored(chunk, WIDTH) - shift_for(greatest));
        total = fmaf(stored(chunk, WIDTH + 1), fading, total);
        sum = fmaf(stored(chunk, column), fading, sum);
    }
    return total == 0 ? 0.0f : sum / total;
}
