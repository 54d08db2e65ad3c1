// The floats of each `cudaDataType`.

#include <cstring>

#include "standin.h"

extern "C" unsigned short standin_to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
extern "C" float standin_from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

size_t width_of(int64_t type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

double read_number(int64_t type, const void* from) {
    if (type == CUDA_R_64F) return *static_cast<const double*>(from);
    if (type == CUDA_R_32F) return *static_cast<const float*>(from);
    uint16_t bits;
    std::memcpy(&bits, from, 2);
    return type == CUDA_R_16F ? standin_from_half(bits) : __builtin_bit_cast(float, uint32_t(bits) << 16);
}

void write_number(int64_t type, void* to, double value) {
    uint32_t bits = __builtin_bit_cast(uint32_t, float(value));
    uint16_t half = type == CUDA_R_16F ? standin_to_half(value) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    std::memcpy(to, type == CUDA_R_64F ? (const void*)&value : type == CUDA_R_32F ? (const void*)&bits : &half, width_of(type));
}

double to_tf32(double x) { return __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, float(x)) + 0x1000) & ~0x1fffu); }
