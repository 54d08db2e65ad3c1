// Runs a kernel's threads as coroutines, a block at a time. A warp goes as far as it can before the next one starts, and
// every other block takes its warps in reverse, so that a missing barrier gives wrong numbers.

#include <algorithm>
#include <cstring>
#include <map>

#include "standin.h"

struct Index { unsigned x; };
extern "C" {
Index threadIdx, blockIdx;

// Saves the registers that a call preserves, and goes on where the stack `to` left off.
void switch_stacks(void** from, void* to);
}
asm(R"(
    .text
    .globl switch_stacks
    .hidden switch_stacks
switch_stacks:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret
)");

namespace {

constexpr size_t STACK_WORDS = 8 * 1024 + 8, SHARED_BYTES = 48 * 1024;

enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct Thread {
    void* stack;
    State state;
    uint64_t offered, received;
    int distance;
};

alignas(16) void* stacks[1024][STACK_WORDS];
Thread threads[1024];
void* scheduler;
CUfunction running;
const uint64_t* arguments;
const char* trapped;

alignas(16) char shared[SHARED_BYTES];
size_t shared_used;
std::map<const void*, void*> shared_arrays;

void pause(State state) {
    threads[threadIdx.x].state = state;
    switch_stacks(&threads[threadIdx.x].stack, scheduler);
}

void begin() {
    running->enter(arguments);
    pause(DONE);
}

bool all_are(State state, unsigned first, unsigned count) {
    return std::all_of(threads + first, threads + first + count, [=](const Thread& thread) { return thread.state == state; });
}

void run_warp(unsigned first, unsigned lanes) {
    for (;;) {
        for (threadIdx.x = first; threadIdx.x < first + lanes; ++threadIdx.x) {
            if (threads[threadIdx.x].state == READY) switch_stacks(&scheduler, threads[threadIdx.x].stack);
            if (trapped) throw Trap{std::exchange(trapped, nullptr)};
        }
        if (lanes < 32 || !all_are(AT_SHUFFLE, first, lanes)) return;
        for (unsigned lane = first; lane < first + lanes; ++lane) {
            threads[lane].received = threads[lane ^ threads[lane].distance].offered;
            threads[lane].state = READY;
        }
    }
}

void run_block(unsigned count) {
    shared_used = 0;
    shared_arrays.clear();
    for (unsigned at = 0; at < count; ++at) {
        stacks[at][STACK_WORDS - 2] = reinterpret_cast<void*>(&begin);
        threads[at].stack = &stacks[at][STACK_WORDS - 8];
    }
    for (unsigned warps = (count + 31) / 32;;) {
        std::for_each(threads, threads + count, [](Thread& thread) { thread.state = READY; });
        for (unsigned warp = 0; warp < warps; ++warp) {
            unsigned first = 32 * (blockIdx.x % 2 ? warps - 1 - warp : warp);
            run_warp(first, std::min(32u, count - first));
        }
        if (all_are(DONE, 0, count)) return;
        if (!all_are(AT_BARRIER, 0, count)) throw Trap{"a barrier or a shuffle that not all threads reach"};
    }
}

}  // namespace

void run_grid(CUfunction kernel, unsigned blocks, unsigned count, const uint64_t* words) {
    running = kernel;
    arguments = words;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(count);
}

extern "C" {

void standin_trap(const char* cause) {
    trapped = cause;
    pause(DONE);
}

void __syncthreads() { pause(AT_BARRIER); }

uint64_t standin_shuffle(unsigned mask, uint64_t value, int distance) {
    if (mask != ~0u || distance < 0 || distance > 31) standin_trap("a shuffle that is not of the whole warp");
    threads[threadIdx.x].offered = value;
    threads[threadIdx.x].distance = distance;
    pause(AT_SHUFFLE);
    return threads[threadIdx.x].received;
}

void* standin_shared(const void* site, size_t bytes) {
    void*& array = shared_arrays[site];
    if (!array) {
        if (shared_used + bytes > SHARED_BYTES) standin_trap("more than 48 KB of static shared memory");
        array = std::memset(shared + shared_used, 0xff, bytes);
        shared_used += (bytes + 7) / 8 * 8;
    }
    return array;
}

// The fragments are where PTX's manual puts them, by a lane's group of four and its place in that group.
void standin_mma(const char* shape, float* sums, const unsigned* a, const unsigned* b) {
    int64_t type = !std::strcmp(shape, "m16n8k8.row.col.f32.tf32.tf32.f32")    ? CUDA_R_32F
                   : !std::strcmp(shape, "m16n8k16.row.col.f32.f16.f16.f32")   ? CUDA_R_16F
                   : !std::strcmp(shape, "m16n8k16.row.col.f32.bf16.bf16.f32") ? CUDA_R_16BF
                                                                               : -1;
    if (type < 0) standin_trap("an unknown mma");
    static float lefts[32][16][16], rights[32][16][8];
    unsigned warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
    auto element = [&](const unsigned* words, int index) -> float {
        if (type == CUDA_R_32F) return __builtin_bit_cast(float, words[index] & ~0x1fffu);
        return read_number(type, reinterpret_cast<const char*>(words) + 2 * index);
    };
    int depth = type == CUDA_R_32F ? 8 : 16;
    for (int i = 0; i < depth / 2; ++i) {
        if (depth == 8) lefts[warp][group + i % 2 * 8][place + i / 2 * 4] = element(a, i);
        else lefts[warp][group + i / 2 % 2 * 8][place * 2 + i % 2 + i / 4 * 8] = element(a, i);
    }
    for (int i = 0; i < depth / 4; ++i) rights[warp][depth == 8 ? place + i * 4 : place * 2 + i % 2 + i / 2 * 8][group] = element(b, i);
    standin_shuffle(~0u, 0, 0);
    for (int i = 0; i < 4; ++i) {
        for (int k = 0; k < depth; ++k) sums[i] += lefts[warp][group + i / 2 * 8][k] * rights[warp][k][place * 2 + i % 2];
    }
    standin_shuffle(~0u, 0, 0);
    if (threadIdx.x == 0) counted("mma");
}
}
