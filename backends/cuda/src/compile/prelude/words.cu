// Products on tensor cores. Their operands lie in shared memory as rows of 32-bit words that run along the depth.

// What a word holds. EXACT is an f32 that no tensor core may round.
enum { EXACT, TF32, TWO_F16, TWO_BF16 };
template <int FORMAT> constexpr int PER_WORD = FORMAT >= TWO_F16 ? 2 : 1;

// Rows this much longer than a multiple of eight words put a warp's loads in different banks.
constexpr int SKEW = 4;

template <int FORMAT, class Element> __device__ inline unsigned word_of(Element element) {
    const float first = element(0);
    if constexpr (FORMAT == EXACT) return __float_as_uint(first);
    else if constexpr (FORMAT == TF32) return first != first ? 0x7fc00000 : (__float_as_uint(first) + 0x1000) & ~0x1fffu;
    else if constexpr (FORMAT == TWO_F16) return F16(first).bits | (unsigned)F16(element(1)).bits << 16;
    else return BF16(first).bits | (unsigned)BF16(element(1)).bits << 16;
}

template <int FORMAT> __device__ inline float part_of(unsigned word, int part) {
    if constexpr (FORMAT == TWO_F16) {
        F16 half;
        half.bits = word >> 16 * part;
        return half;
    } else {
        return __uint_as_float(FORMAT == TWO_BF16 ? word >> 16 * part << 16 : word);
    }
}

// Fills a tile with `element(row, term)`. Neighbouring threads read along a row, or else across the rows.
template <int FORMAT, int THREADS, bool ALONG, int ROWS, int STRIDE, class Element>
__device__ inline void stage(unsigned (&tile)[ROWS][STRIDE], Element element) {
    constexpr int WORDS = STRIDE - SKEW;
#pragma unroll 4
    for (int at = threadIdx.x; at < ROWS * WORDS; at += THREADS) {
        const int row = ALONG ? at / WORDS : at % ROWS, word = ALONG ? at % WORDS : at / ROWS;
        tile[row][word] = word_of<FORMAT>([&](int part) -> float { return element(row, word * PER_WORD<FORMAT> + part); });
    }
}

// A warp shares 16 by 8 sums. This is where the four of a thread lie among them.
__device__ inline int row_of_sum(int at) { return threadIdx.x % 32 / 4 + at / 2 * 8; }
__device__ inline int column_of_sum(int at) { return threadIdx.x % 4 * 2 + at % 2; }

#define MMA(shape, sums, a, b)                                                                                    \
    asm volatile("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Adds the products of 16 rows of `left` with 8 rows of `right`, over eight words of each. The whole warp must call it.
template <int FORMAT, int LEFT, int RIGHT>
__device__ inline void multiply_words(float (&sums)[4], unsigned (*left)[LEFT], int of_left, unsigned (*right)[RIGHT], int of_right) {
    if constexpr (FORMAT != EXACT && __CUDA_ARCH__ >= 800) {
        const int row = threadIdx.x % 32 / 4, word = of_left + threadIdx.x % 4, other = of_right + threadIdx.x % 4;
        const unsigned a[4] = {left[row][word], left[row + 8][word], left[row][word + 4], left[row + 8][word + 4]};
        const unsigned b[2] = {right[row][other], right[row][other + 4]};
        if constexpr (FORMAT == TF32) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", sums, a, b);
        if constexpr (FORMAT == TWO_F16) MMA("m16n8k16.row.col.f32.f16.f16.f32", sums, a, b);
        if constexpr (FORMAT == TWO_BF16) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", sums, a, b);
    } else {
#pragma unroll
        for (int term = 0; term < 8 * PER_WORD<FORMAT>; ++term) {
            const int word = term / PER_WORD<FORMAT>, part = term % PER_WORD<FORMAT>;
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                const float factor = part_of<FORMAT>(left[row_of_sum(at)][of_left + word], part);
                sums[at] = fmaf(factor, part_of<FORMAT>(right[column_of_sum(at)][of_right + word], part), sums[at]);
            }
        }
    }
}
