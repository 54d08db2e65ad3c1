// The driver: memory, streams, graphs, and the controls that tests use.

#include <cstring>
#include <iostream>
#include <map>

#include "standin.h"

using Work = std::vector<std::function<void()>>;

struct CUstream_st {
    Work queued;
    // A fault is sticky. On a GPU it would poison the whole context, which tests share.
    CUresult fault = CUDA_SUCCESS;
};
struct CUgraph_st { Work work; };
struct CUgraphExec_st { Work work; };
struct CUmod_st { std::vector<std::pair<std::string, CUfunction>> kernels; };
struct CUctx_st {};
struct CUevent_st { CUstream recorded_on; };

std::recursive_mutex state_lock;

namespace {

struct Allocation {
    std::vector<char> bytes;
    bool is_mapped;
};

// Addresses are never used twice, and none is one that the host could read.
std::map<CUdeviceptr, Allocation> allocations;
std::map<const char*, size_t> sizes_by_start;
CUdeviceptr next_address = 0x4000'0000'0000'0000;

thread_local std::map<std::string, long> counts, settings;
thread_local int contexts;

CUdeviceptr allocate(size_t bytes, bool is_mapped) {
    allocations[next_address] = {std::vector<char>(bytes, char(0xff)), is_mapped};
    sizes_by_start[allocations[next_address].bytes.data()] = bytes;
    counts["live allocations"] += 1;
    return std::exchange(next_address, next_address + (bytes / 256 + 2) * 256);
}

CUresult release(CUdeviceptr address) {
    counts["live allocations"] -= 1;
    if (allocations.count(address)) sizes_by_start.erase(allocations[address].bytes.data());
    return allocations.erase(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUdeviceptr mapped_at(void* memory) {
    for (auto& [address, allocation] : allocations) {
        if (allocation.is_mapped && allocation.bytes.data() == memory) return address;
    }
    return 0;
}

CUresult drain(CUstream stream) {
    counts["waits"] += !stream->queued.empty();
    for (auto& work : std::exchange(stream->queued, {})) {
        try {
            if (stream->fault == CUDA_SUCCESS) work();
        } catch (const Trap& trap) {
            std::cerr << "the stand-in GPU met " << trap.cause << "\n";
            stream->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
        }
    }
    return stream->fault;
}

}  // namespace

long setting(const char* name, long otherwise) { return settings.count(name) ? settings[name] : otherwise; }
bool has_context() { return contexts > 0; }

int counted(const char* function) {
    std::string name = function;
    name = name.substr(0, name.find("_v2"));
    return ++counts[name] == setting((name + " fails on call").c_str(), 0) ? setting("status", CUDA_ERROR_UNKNOWN) : 0;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
    if (!stream) return CUDA_ERROR_INVALID_HANDLE;
    stream->queued.push_back(std::move(work));
    return stream->fault;
}

extern "C" {

void standin_set(const char* name, long value) { settings[name] = value; }
long standin_count(const char* name) { return setting(name, counts[name]); }

bool standin_holds(const void* first, size_t bytes) {
    auto found = sizes_by_start.upper_bound(static_cast<const char*>(first));
    if (found == sizes_by_start.begin()) return false;
    --found;
    return static_cast<const char*>(first) + bytes <= found->first + found->second;
}

// Also gives the bytes of the allocation on each side. Outside any, there are none.
char* standin_locate(CUdeviceptr address, long long* before, long long* after) {
    *before = *after = 0;
    auto found = allocations.upper_bound(address);
    if (found == allocations.begin() || address - (--found)->first > found->second.bytes.size()) return nullptr;
    *before = address - found->first;
    *after = found->second.bytes.size() - *before;
    return found->second.bytes.data() + *before;
}
}

char* device_bytes(CUdeviceptr address, size_t count) {
    long long before, after;
    char* bytes = standin_locate(address, &before, &after);
    if (size_t(after) < count) throw Trap{"a copy or a product out of bounds"};
    return bytes;
}

#define IN_CONTEXT   \
    BEGIN(CUresult); \
    if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT

CUresult cuInit(unsigned flags) {
    BEGIN(CUresult);
    return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "the stand-in's error", CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(known) \
    if (error == known) return *name = #known, CUDA_SUCCESS
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_INVALID_CONTEXT);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_NO_BINARY_FOR_GPU);
    NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, ordinal < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDeviceGetName(char* name, int length, CUdevice) { return std::strncpy(name, "Stand-in GPU", length), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = setting("capability", 80) / 10, CUDA_SUCCESS;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = setting("capability", 80) % 10, CUDA_SUCCESS;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    standin_set("device", device);
    static CUctx_st primary;
    return *context = &primary, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return context ? (++contexts, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxPopCurrent(CUcontext*) { return contexts-- > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    {
        IN_CONTEXT;
    }
    if (!std::strncmp(static_cast<const char*>(image), "\177ELF", 4)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    CUmod_st loaded;
    if (!compile_for_host(static_cast<const char*>(image), loaded.kernels)) return CUDA_ERROR_INVALID_IMAGE;
    return *module = new CUmod_st(loaded), CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    return delete module, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    IN_CONTEXT;
    for (auto& [own, kernel] : module->kernels) {
        if (own == name) return *function = kernel, CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    IN_CONTEXT;
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    return bytes >> 32 ? CUDA_ERROR_OUT_OF_MEMORY : (*address = allocate(bytes, false), CUDA_SUCCESS);
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT;
    return release(address);
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
    IN_CONTEXT;
    if (flags != CU_MEMHOSTALLOC_DEVICEMAP) return CUDA_ERROR_INVALID_VALUE;
    return *memory = allocations[allocate(bytes, true)].bytes.data(), CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned flags) {
    IN_CONTEXT;
    return flags == 0 && (*address = mapped_at(memory)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFreeHost(void* memory) {
    IN_CONTEXT;
    return release(mapped_at(memory));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t count, CUstream stream) {
    IN_CONTEXT;
    counts["bytes up"] += count;
    return enqueue(stream, [=] { std::memcpy(device_bytes(to, count), from, count); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t count, CUstream stream) {
    IN_CONTEXT;
    counts["bytes down"] += count;
    enqueue(stream, [=] { std::memcpy(to, device_bytes(from, count), count); });
    return drain(stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t count, CUstream stream) {
    IN_CONTEXT;
    counts["bytes within"] += count;
    return enqueue(stream, [=] { std::memcpy(device_bytes(to, count), device_bytes(from, count), count); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    IN_CONTEXT;
    return flags == CU_STREAM_NON_BLOCKING ? (*stream = new CUstream_st, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamDestroy(CUstream stream) {
    IN_CONTEXT;
    return drain(stream), delete stream, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    return drain(stream);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    IN_CONTEXT;
    return flags == CU_EVENT_DISABLE_TIMING ? (*event = new CUevent_st{}, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    return event->recorded_on = stream == CU_STREAM_LEGACY ? nullptr : stream, CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT;
    if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, [other = event->recorded_on] { other ? drain(other) : CUDA_SUCCESS; });
}

static CUresult work_of(const CUDA_KERNEL_NODE_PARAMS& own, std::function<void()>& work) {
    static_assert(sizeof own == 72, "the backend's declaration has this size");
    CUfunction kernel = own.func;
    unsigned blocks = own.gridDimX, threads = own.blockDimX;
    if (own.gridDimY * own.gridDimZ * own.blockDimY * own.blockDimZ != 1 || own.sharedMemBytes != 0 || own.extra) return CUDA_ERROR_NOT_SUPPORTED;
    if (blocks == 0 || blocks > 0x7fffffff || threads == 0 || threads > 1024 || kernel->parameters * 8 > 4096) return CUDA_ERROR_INVALID_VALUE;
    if (threads > kernel->most_threads) return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
    std::vector<uint64_t> words;
    for (size_t at = 0; at < kernel->parameters; ++at) words.push_back(*static_cast<uint64_t*>(own.kernelParams[at]));
    return work = [=] { run_grid(kernel, blocks, threads, words.data()); }, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters, void** extra) {
    IN_CONTEXT;
    std::function<void()> work;
    CUresult status = work_of({kernel, blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes, parameters, extra}, work);
    return status == CUDA_SUCCESS ? enqueue(stream, work) : status;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
    IN_CONTEXT;
    return flags == 0 ? (*graph = new CUgraph_st, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

// A node is its count, and one that does not depend on the latest runs first.
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count, const CUDA_KERNEL_NODE_PARAMS* own) {
    IN_CONTEXT;
    std::function<void()> work;
    if (CUresult status = work_of(*own, work)) return status;
    bool follows = count == 1 && size_t(*after) == graph->work.size();
    graph->work.insert(follows ? graph->work.end() : graph->work.begin(), work);
    return *node = CUgraphNode(graph->work.size()), CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* replay, CUgraph graph, unsigned long long) {
    IN_CONTEXT;
    return *replay = new CUgraphExec_st{graph->work}, CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec replay) { return delete replay, CUDA_SUCCESS; }

CUresult cuGraphLaunch(CUgraphExec replay, CUstream stream) {
    IN_CONTEXT;
    for (auto& work : replay->work) enqueue(stream, work);
    return stream->fault;
}
