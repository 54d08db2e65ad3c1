// A stand-in for NVIDIA's driver, NVRTC, cuBLASLt and cuDNN, for tests on machines with no GPU. It is compiled against
// NVIDIA's own headers, so the backend meets their signatures and constants.
//
// - Kernels are compiled for the host, and run with blocks, shared memory, barriers, shuffles and `mma` as PTX lays
//   it out. A vector must be aligned. NVRTC wants the options without which some real one refuses or contracts.
// - A device address is no host address. New memory is poisoned, and every access is checked against its allocation.
// - Work is only queued until something waits for it, so a missing wait shows. An upload reads its source only then.
// - There is no stream capture. A graph's nodes run in the order of their dependencies alone.
// - The libraries check workspaces and alignments, and cuDNN offers unfaithful engines first.
// - Calls are counted and can be made to fail, for each thread apart.
#pragma once

#include <cuda.h>
#include <library_types.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

extern std::recursive_mutex state_lock;

// Counts a call, and gives the status that a test has asked it to fail with, or zero.
int counted(const char* function);
extern "C" void standin_set(const char* name, long value);
long setting(const char* name, long otherwise);

#define BEGIN(Status)                       \
    std::lock_guard held_lock(state_lock);  \
    if (int injected = counted(__func__)) return Status(injected)

// What queued work throws where a GPU would fault.
struct Trap {
    std::string cause;
};

// The host's pointer to device memory.
char* device_bytes(CUdeviceptr address, size_t count);
CUresult enqueue(CUstream stream, std::function<void()> work);
bool has_context();

size_t width_of(int64_t type);
double read_number(int64_t type, const void* from);
void write_number(int64_t type, void* to, double value);
double to_tf32(double x);

struct CUfunc_st {
    void (*enter)(const uint64_t* words);
    unsigned most_threads;
    size_t parameters;
};

// The kernels of some CUDA C by name, or nothing if it does not compile. Each is compiled once in a process.
bool compile_for_host(const std::string& source, std::vector<std::pair<std::string, CUfunction>>& kernels);
void run_grid(CUfunction kernel, unsigned blocks, unsigned threads, const uint64_t* words);
