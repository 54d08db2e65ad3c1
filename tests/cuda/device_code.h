// What CUDA C takes for granted, for a host compiler. It includes nothing, so that it compiles quickly.

#define __device__
#define __global__
#define __launch_bounds__(threads)

struct Index { unsigned x; };

extern "C" {
extern Index threadIdx, blockIdx;
void __syncthreads();
unsigned long long standin_shuffle(unsigned mask, unsigned long long value, int distance);
void* standin_shared(const void* site, unsigned long bytes);
char* standin_locate(unsigned long long address, long long* before, long long* after);
[[noreturn]] void standin_trap(const char* cause);
unsigned short standin_to_half(float x);
float standin_from_half(unsigned short bits);
void standin_mma(const char* shape, float* sums, const unsigned* a, const unsigned* b);
bool standin_holds(const void* first, unsigned long bytes);

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(fabs) UNARY(rint) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log2)
UNARY(log10) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh)
UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(lgamma)
BINARY(pow) BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(fmax)
double fma(double, double, double);
float fmaf(float, float, float);
}

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    unsigned long long word = 0;
    __builtin_memcpy(&word, &value, sizeof value);
    word = standin_shuffle(mask, word, distance);
    __builtin_memcpy(&value, &word, sizeof value);
    return value;
}

// One thread runs at a time.
inline unsigned long long atomicCAS(unsigned long long* word, unsigned long long expected, unsigned long long value) {
    unsigned long long old = *word;
    return *word = old == expected ? value : old, old;
}

// Kernels use this cast only to load or store a vector.
template <class To> To as_vector(const void* first) {
    if ((unsigned long)first % __alignof__(*To()) != 0) standin_trap("a misaligned vector");
    if (!standin_holds(first, sizeof *To())) standin_trap("a vector out of bounds");
    return (To)first;
}
#define reinterpret_cast as_vector

// Takes the place of a kernel's pointer.
template <class T> struct Checked {
    T* first;
    long long before, after;

    explicit Checked(unsigned long long address) {
        first = (T*)standin_locate(address, &before, &after);
        if (address % sizeof(T) != 0) standin_trap("a misaligned pointer");
    }

    T& operator[](long long index) const {
        if (index < -before / (long long)sizeof(T) || index >= after / (long long)sizeof(T)) standin_trap("an access out of bounds");
        return first[index];
    }
};
