// What every generated kernel builds on. It includes no header, so NVRTC alone can compile it.

typedef long long i64;
typedef unsigned long long u64;

#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define ALL_LANES 0xffffffffu

struct F16 {
    unsigned short bits;
    __device__ explicit F16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    __device__ operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};

struct BF16 {
    unsigned short bits;
    __device__ explicit BF16(float x) {
        unsigned all = __float_as_uint(x);
        bits = x != x ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
    }
    __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

// C leaves the integer of a NaN undefined.
template <class S> __device__ inline i64 whole(S x) { return x != x ? 0 : (i64)x; }

// It lies in the host's memory, and is read when the host next waits. The earliest kernel's report stays.
struct Fault { i64 kind, site, index, size; };
enum { BAD_INDEX = 1, DIVISION_BY_ZERO = 2, FAILED_ASSERTION = 3 };

__device__ inline void report(volatile Fault* fault, i64 kind, i64 site, i64 index, i64 size) {
    if (fault->kind != 0) return;
    fault->site = site;
    fault->index = index;
    fault->size = size;
    fault->kind = kind;
}

// The position that an index stands for, or -1 after a report.
__device__ inline i64 checked(i64 index, i64 size, bool wraps, Fault* fault, i64 site) {
    i64 position = wraps && index < 0 ? index + size : index;
    if (position >= 0 && position < size) return position;
    report(fault, BAD_INDEX, site, index, size);
    return -1;
}

__device__ inline i64 divisor(i64 b, Fault* fault, i64 site) {
    if (b == 0) report(fault, DIVISION_BY_ZERO, site, 0, 0);
    return b == 0 ? 1 : b;
}

// Both pass NaN on.
template <class S> __device__ inline S larger(S a, S b) { return a > b || a != a ? a : b; }
template <class S> __device__ inline S smaller(S a, S b) { return a < b || a != a ? a : b; }

// Integers wrap, as in PyTorch.
template <class S> __device__ inline S plus(S a, S b) { return a + b; }
template <class S> __device__ inline S minus(S a, S b) { return a - b; }
template <class S> __device__ inline S times(S a, S b) { return a * b; }
template <class S> __device__ inline S quotient(S a, S b) { return a / b; }
__device__ inline i64 plus(i64 a, i64 b) { return (u64)a + (u64)b; }
__device__ inline i64 minus(i64 a, i64 b) { return (u64)a - (u64)b; }
__device__ inline i64 times(i64 a, i64 b) { return (u64)a * (u64)b; }
__device__ inline i64 quotient(i64 a, i64 b) { return b == -1 ? minus(0LL, a) : a / b; }

__device__ inline float leftover(float a, float b) { return fmodf(a, b); }
__device__ inline double leftover(double a, double b) { return fmod(a, b); }
__device__ inline i64 leftover(i64 a, i64 b) { return b == -1 ? 0 : a % b; }

template <class S> __device__ inline bool rounds_up(S a, S b) {
    S rest = leftover(a, b);
    return rest != 0 && (rest < 0) != (b < 0);
}
template <class S> __device__ inline S modulo(S a, S b) { return leftover(a, b) + (rounds_up(a, b) ? b : 0); }
template <class S> __device__ inline S floor_quotient(S a, S b) {
    return b == 0 ? a / b : (S)rint((double)((a - leftover(a, b)) / b)) - rounds_up(a, b);
}
__device__ inline i64 floor_quotient(i64 a, i64 b) { return quotient(a, b) - rounds_up(a, b); }

__device__ inline i64 whole_power(i64 base, i64 exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    i64 result = 1;
    for (; exponent > 0; exponent >>= 1, base = times(base, base)) {
        if (exponent & 1) result = times(result, base);
    }
    return result;
}
__device__ inline i64 shifted_left(i64 a, i64 by) { return by < 0 || by > 63 ? 0 : (i64)((u64)a << by); }
__device__ inline i64 shifted_right(i64 a, i64 by) { return a >> (by < 0 || by > 63 ? 63 : by); }

// NaN counts as larger than everything.
template <class S> __device__ inline bool sorts_before(S a, S b) { return a < b || (a == a && b != b); }

template <class S, class Combine> __device__ inline S fold_warp(S value, Combine combine) {
    for (int distance = 16; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Folds `term(0)` to `term(count - 1)`. With one thread it is a plain loop. Otherwise all the block's threads must call
// it, and all get the result.
template <int THREADS, class S, class I, class Term, class Combine>
__device__ inline S fold(I count, S identity, Term term, Combine combine) {
    S value = identity;
    for (I at = THREADS == 1 ? 0 : threadIdx.x; at < count; at += THREADS) value = combine(value, term(at));
    if constexpr (THREADS > 1) value = fold_warp(value, combine);
    if constexpr (THREADS > 32) {
        __shared__ S of_warp[THREADS / 32];
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
        __syncthreads();
        value = fold_warp(threadIdx.x % 32 < THREADS / 32 ? of_warp[threadIdx.x % 32] : identity, combine);
        __syncthreads();
    }
    return value;
}
#define BY(function) [](auto a, auto b) { return function(a, b); }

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
#pragma unroll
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
                sum = plus(sum, times(lefts[term][at / SPAN * 16 + y], rights[term][at % SPAN * 16 + x]));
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

// Sixteen queries of one head, four to a warp, against 32 keys at a time. The softmax is kept as a running maximum and
// total, so the scores are never stored. As in PyTorch, a query that sees no key gives zeros.
template <int DEPTH, int WIDTH, bool CAUSAL, class I, class Query, class Key, class Value, class Mask, class Store>
__device__ inline void attend(I top, I queries, I keys, float scale, Query query, Key key, Value value, Mask mask, Store store) {
    constexpr int PARTS = (WIDTH + 31) / 32;
    __shared__ float asked[16][DEPTH];
    __shared__ float offered[32][DEPTH + 1];
    __shared__ float held[32][PARTS * 32];
    __shared__ float weights[16][32];
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * 4;
    for (int at = threadIdx.x; at < 16 * DEPTH; at += 128) {
        asked[at / DEPTH][at % DEPTH] = top + at / DEPTH < queries ? query(top + at / DEPTH, at % DEPTH) : 0.0f;
    }
    float greatest[4] = {-INF, -INF, -INF, -INF}, totals[4] = {}, sums[4][PARTS] = {};
    for (I first = 0; first < (CAUSAL && top + 16 < keys ? top + 16 : keys); first += 32) {
        for (int at = threadIdx.x; at < 32 * DEPTH; at += 128) {
            offered[at / DEPTH][at % DEPTH] = first + at / DEPTH < keys ? key(first + at / DEPTH, at % DEPTH) : 0.0f;
        }
        for (int at = threadIdx.x; at < 32 * PARTS * 32; at += 128) {
            const int row = at / (PARTS * 32), column = at % (PARTS * 32);
            held[row][column] = first + row < keys && column < WIDTH ? value(first + row, column) : 0.0f;
        }
        __syncthreads();
        float scores[4] = {};
        for (int term = 0; term < DEPTH; ++term) {
#pragma unroll
            for (int row = 0; row < 4; ++row) scores[row] += asked[own + row][term] * offered[lane][term];
        }
#pragma unroll
        for (int row = 0; row < 4; ++row) {
            const I position = top + own + row;
            const bool sees = position < queries && first + lane < keys && (!CAUSAL || first + lane <= position);
            const float score = sees ? scores[row] * scale + mask(position, first + lane) : -INF;
            const float most = fmaxf(greatest[row], fold_warp(score, BY(fmaxf))), shift = most == -INF ? 0.0f : most;
            const float weight = expf(score - shift), fading = expf(greatest[row] - shift);
            greatest[row] = most;
            totals[row] = totals[row] * fading + fold_warp(weight, BY(plus));
            weights[own + row][lane] = weight;
#pragma unroll
            for (int part = 0; part < PARTS; ++part) sums[row][part] *= fading;
        }
        __syncthreads();
        for (int term = 0; term < 32; ++term) {
#pragma unroll
            for (int at = 0; at < 4 * PARTS; ++at) {
                sums[at / PARTS][at % PARTS] += weights[own + at / PARTS][term] * held[term][at % PARTS * 32 + lane];
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int at = 0; at < 4 * PARTS; ++at) {
        const int row = at / PARTS, column = at % PARTS * 32 + lane;
        if (top + own + row < queries && column < WIDTH) {
            store(top + own + row, column, totals[row] == 0 ? 0.0f : sums[row][at % PARTS] / totals[row]);
        }
    }
}
