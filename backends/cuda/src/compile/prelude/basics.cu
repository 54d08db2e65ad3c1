// What every generated kernel builds on. It includes no header, so NVRTC alone can compile it.
// It is compiled without contraction, so a product and a sum round twice unless they are a `multiply_add`.

typedef long long i64;
typedef unsigned long long u64;

#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define ALL_LANES 0xffffffffu

struct F16 {
    unsigned short bits;
    F16() = default;
    __device__ explicit F16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    __device__ operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};

struct BF16 {
    unsigned short bits;
    BF16() = default;
    __device__ explicit BF16(float x) {
        unsigned all = __float_as_uint(x);
        bits = x != x ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
    }
    __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

// C leaves the integer of a NaN undefined.
template <class S> __device__ inline i64 whole(S x) { return x != x ? 0 : (i64)x; }

// It lies in the host's memory, and is read when the host next waits. The earliest report stays, and one thread makes it.
struct Fault { i64 kind, site, index, size; };
enum { BAD_INDEX = 1, DIVISION_BY_ZERO = 2, FAILED_ASSERTION = 3 };

__device__ inline void report(Fault* fault, i64 kind, i64 site, i64 index, i64 size) {
    if (atomicCAS((u64*)&fault->kind, 0ULL, (u64)kind) != 0) return;
    fault->site = site;
    fault->index = index;
    fault->size = size;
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

__device__ inline float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline double multiply_add(double a, double b, double c) { return fma(a, b, c); }
__device__ inline i64 multiply_add(i64 a, i64 b, i64 c) { return plus(times(a, b), c); }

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

// Over each LANES neighbouring threads. The whole warp must call it.
template <int LANES = 32, class S, class Combine> __device__ inline S fold_warp(S value, Combine combine) {
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Folds `term(0)` to `term(count - 1)`. With one thread it is a plain loop. Otherwise all the block's threads must call
// it, and all get the result.
template <int THREADS, class S, class I, class Term, class Combine>
__device__ inline S fold(I count, S identity, Term term, Combine combine) {
    S value = identity;
    // Unrolled further, a short loop with much indexing spills.
#pragma unroll 4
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

// Gives `store` each running total. Every thread of the block takes a stretch, and starts from those before its own.
template <int THREADS, class S, class I, class Term, class Combine, class Store>
__device__ inline void scan(I count, S identity, Term term, Combine combine, Store store) {
    __shared__ S of_stretch[THREADS];
    const I span = (count + THREADS - 1) / THREADS, first = threadIdx.x * span, end = smaller<I>(first + span, count);
    S total = identity;
    for (I at = first; at < end; ++at) total = combine(total, term(at));
    of_stretch[threadIdx.x] = total;
    __syncthreads();
    total = identity;
    for (unsigned earlier = 0; earlier < threadIdx.x; ++earlier) total = combine(total, of_stretch[earlier]);
    for (I at = first; at < end; ++at) store(at, total = combine(total, term(at)));
}

// How many of the first `count` positions pass a test that only some first ones pass.
template <class I, class Test> __device__ inline I count_passing(I count, Test passes) {
    I low = 0;
    for (; count > 0; count /= 2) low += passes(low + count / 2) ? count - count / 2 : 0;
    return low;
}

// Neighbours that one instruction loads or stores. The first must lie on a multiple of N.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };
template <int N, class T> __device__ inline Pack<T, N>& pack_at(T& first) { return *reinterpret_cast<Pack<T, N>*>(&first); }
template <int N, class T> __device__ inline Pack<T, N> pack_at(const T& first) { return *reinterpret_cast<const Pack<T, N>*>(&first); }
