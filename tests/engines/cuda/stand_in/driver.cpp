// A test-only libcuda.so.1 with two devices. Device 0 is an sm_90, and device 1 an sm_86 with no memory pools.

#include <cuda.h>
#include <fcntl.h>

#include <chrono>
#include <thread>

#include "kernels.h"

using namespace stand_in;
using namespace std::chrono_literals;

namespace {

constexpr int DEVICES = 2, CAPABILITIES[DEVICES] = {90, 86};
constexpr int QUERIES_BEFORE_PROGRESS = 3;  // so that polling ends, while a single query finds nothing done

struct Context {
    int device;
    Stream *default_stream;
};

struct Event {
    int device;
    bool timed;
    Clock clock;
    int queries = 0;
    std::shared_ptr<double> milliseconds;
};

struct Function {
    int device;
    void (*kernel)(kernels::Step);
};

struct Module {
    int device;
};

bool initialised = false;
Context contexts[DEVICES];
thread_local std::vector<Context *> current;
std::map<std::string, long> calls;

void require(bool holds, CUresult otherwise) {
    if (!holds) throw otherwise;
}

int device() {
    require(!current.empty(), CUDA_ERROR_INVALID_CONTEXT);
    return current.back()->device;
}

Stream *stream_of(CUstream handle) {
    int here = device();
    Stream *stream = handle ? (Stream *)handle : contexts[here].default_stream;
    require(stream->device == here, CUDA_ERROR_INVALID_HANDLE);
    return stream;
}

void wait_for(const Clock clock) {
    run_to(clock);
    host_clock.join(clock);
}

void run_in_background(const Clock clock) {
    std::lock_guard guard(lock);
    run_to(clock);
}

uint64_t allocate(size_t size, int where) {
    require(size, CUDA_ERROR_INVALID_VALUE);
    auto memory = std::make_unique<Allocation>(size, where);
    uint64_t address = memory->address;
    allocations[address] = std::move(memory);
    return address;
}

Allocation &allocation(uint64_t start, bool imported) {
    require(allocations.count(start) && allocations[start]->imported == imported, CUDA_ERROR_INVALID_VALUE);
    return *allocations[start];
}

void release(uint64_t address) {
    Allocation &memory = allocation(address, false);
    if (memory.importers && *memory.importers) throw Fault{"memory is freed that another process has mapped"};
    allocations.erase(address);
}

struct Exported {
    int process, file;
    size_t size;
};

Exported export_memory(uint64_t address) {
    Allocation &memory = allocation(address, false);
    require(memory.device == device(), CUDA_ERROR_INVALID_VALUE);
    if (memory.file < 0) {
        int file = memfd_create("stand-in", MFD_CLOEXEC);
        require(pwrite(file, memory.bytes, memory.size, PAGE) == ssize_t(memory.size), CUDA_ERROR_OUT_OF_MEMORY);
        memory.share(file);
    }
    return {getpid(), memory.file, memory.size};
}

uint64_t import_memory(Exported from) {
    require(from.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    std::string path = "/proc/" + std::to_string(from.process) + "/fd/" + std::to_string(from.file);
    int here = device(), file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    require(file >= 0, CUDA_ERROR_INVALID_HANDLE);
    Allocation &memory = *allocations[allocate(from.size, here)];
    memory.share(file);
    memory.imported = true;
    ++*memory.importers;
    return memory.address;
}

// Pageable memory is read during the call, and written after a wait, as the real driver does.
void copy(uint64_t to, uint64_t from, size_t size, Stream *stream) {
    bool staged = !allocation_at(from), waits = !allocation_at(to);
    std::string bytes = staged ? std::string((char *)from, size) : "";
    enqueue(stream, "a memcpy", [=] {
        const char *source = staged ? bytes.data() : touch(from, size, 1, false);
        std::memmove(waits ? (char *)to : touch(to, size, 1, true), source, size);
    });
    if (waits) wait_for(stream->clock);
}

template <class Body> CUresult entry(const char *name, Body body) {
    std::lock_guard guard(lock);
    calls[name]++;
    try {
        require(initialised, CUDA_ERROR_NOT_INITIALIZED);
        body();
    } catch (CUresult status) {
        return status;
    } catch (Fault &error) {
        fault = error.what;
    }
    return fault.empty() ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
}

std::map<std::string, void *> entries;

// The cast to the type of the real declaration checks each signature against cuda.h.
#define ENTRY(name, parameters, ...)                                                            \
    void *const entry_##name = entries[#name] = (void *)static_cast<decltype(&name)>(           \
        [] parameters { return entry(#name, [&] { __VA_ARGS__; }); });

ENTRY(cuDriverGetVersion, (int *version), *version = 13000)
ENTRY(cuDeviceGet, (CUdevice *out, int ordinal),
      require(0 <= ordinal && ordinal < DEVICES, CUDA_ERROR_INVALID_DEVICE);
      *out = ordinal)
ENTRY(cuDeviceGetAttribute, (int *value, CUdevice_attribute attribute, CUdevice on),
      if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = CAPABILITIES[on] / 10;
      else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = CAPABILITIES[on] % 10;
      else if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) *value = on == 0;
      else throw CUDA_ERROR_NOT_SUPPORTED)
ENTRY(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice on), *context = (CUcontext)&contexts[on])
ENTRY(cuCtxPushCurrent, (CUcontext context), current.push_back((Context *)context))
ENTRY(cuCtxPopCurrent, (CUcontext *context), device(); *context = (CUcontext)current.back(); current.pop_back())
ENTRY(cuCtxGetCurrent, (CUcontext *context), *context = current.empty() ? nullptr : (CUcontext)current.back())
ENTRY(cuCtxSynchronize, (),
      for (size_t i = 0; i < streams.size(); i++) if (streams[i].device == device()) wait_for(streams[i].clock))

ENTRY(cuModuleLoadData, (CUmodule *module, const void *image),
      auto bytes = (const unsigned char *)image;
      require(!std::memcmp(bytes, "\177ELF", 4), CUDA_ERROR_INVALID_IMAGE);
      // The architecture is in the ELF flags, one byte further on since ABI version 8.
      require(bytes[bytes[8] < 8 ? 48 : 49] == CAPABILITIES[device()], CUDA_ERROR_NO_BINARY_FOR_GPU);
      *module = (CUmodule) new Module{device()})
ENTRY(cuModuleGetFunction, (CUfunction *function, CUmodule module, const char *name),
      auto kernel = !std::strcmp(name, "run_copies")   ? kernels::run_copies
                    : !std::strcmp(name, "sum_hashes") ? kernels::sum_hashes
                    : !std::strcmp(name, "run_blocks") ? kernels::run_blocks
                    : !std::strcmp(name, "run_scales") ? kernels::run_scales
                    : !std::strcmp(name, "run_merges") ? kernels::run_merges
                                                       : nullptr;
      require(kernel, CUDA_ERROR_NOT_FOUND);
      *function = (CUfunction) new Function{((Module *)module)->device, kernel})
ENTRY(cuLaunchKernel,
      (CUfunction handle, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
       unsigned block_z, unsigned shared, CUstream stream, void **parameters, void **extra),
      Function function = *(Function *)handle;
      require(function.device == device(), CUDA_ERROR_INVALID_HANDLE);
      require(blocks && blocks < 1u << 31 && threads && threads <= THREADS, CUDA_ERROR_INVALID_VALUE);
      require(grid_y * grid_z * block_y * block_z == 1 && !shared && !extra, CUDA_ERROR_NOT_SUPPORTED);
      kernels::Step step = *(kernels::Step *)parameters[0];
      enqueue(stream_of(stream), "a kernel", [=] { kernels::launch(function.kernel, blocks, threads, step); }))

ENTRY(cuMemAlloc, (CUdeviceptr *address, size_t size), *address = allocate(size, device()))
ENTRY(cuMemFree, (CUdeviceptr address), device(); release(address))
ENTRY(cuIpcGetMemHandle, (CUipcMemHandle *handle, CUdeviceptr address),
      Exported exported = export_memory(address);
      std::memcpy(handle, &exported, sizeof exported))
ENTRY(cuIpcOpenMemHandle, (CUdeviceptr *address, CUipcMemHandle handle, unsigned flags),
      require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CUDA_ERROR_INVALID_VALUE);
      *address = import_memory(kernels::same_bits<Exported>(handle)))
ENTRY(cuIpcCloseMemHandle, (CUdeviceptr address), device(); allocations.erase(allocation(address, true).address))
ENTRY(cuMemHostAlloc, (void **address, size_t size, unsigned), device(); *address = (void *)allocate(size, PINNED))
ENTRY(cuMemFreeHost, (void *address), release(uint64_t(address)))
ENTRY(cuMemAllocAsync, (CUdeviceptr *address, size_t size, CUstream stream),
      require(stream_of(stream)->device == 0, CUDA_ERROR_NOT_SUPPORTED);
      uint64_t start = *address = allocate(size, device());
      enqueue(stream_of(stream), "an allocation", [=] { touch(start, size, 1, true); }))
ENTRY(cuMemFreeAsync, (CUdeviceptr address, CUstream stream),
      require(allocations.count(address), CUDA_ERROR_INVALID_VALUE);
      enqueue(stream_of(stream), "a free", [=] {
          touch(address, allocations[address]->size, 1, true);
          release(address);
      }))
ENTRY(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
      copy(to, from, size, stream_of(stream)))
ENTRY(cuMemcpyHtoDAsync, (CUdeviceptr to, const void *from, size_t size, CUstream stream),
      require(allocation_at(to), CUDA_ERROR_INVALID_VALUE);
      copy(to, uint64_t(from), size, stream_of(stream)))
ENTRY(cuMemcpyDtoHAsync, (void *to, CUdeviceptr from, size_t size, CUstream stream),
      require(allocation_at(from), CUDA_ERROR_INVALID_VALUE);
      copy(uint64_t(to), from, size, stream_of(stream)))

ENTRY(cuStreamCreate, (CUstream *stream, unsigned flags),
      require(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_NOT_SUPPORTED);
      *stream = (CUstream)new_stream(device()))
ENTRY(cuStreamSynchronize, (CUstream stream), wait_for(stream_of(stream)->clock))
ENTRY(cuStreamQuery, (CUstream stream), require(reached(stream_of(stream)->clock), CUDA_ERROR_NOT_READY))
ENTRY(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned),
      stream_of(stream)->clock.join(((Event *)event)->clock))
ENTRY(cuEventCreate, (CUevent *event, unsigned flags),
      *event = (CUevent) new Event{device(), !(flags & CU_EVENT_DISABLE_TIMING)})
ENTRY(cuEventDestroy, (CUevent event), delete (Event *)event)
ENTRY(cuEventRecord, (CUevent handle, CUstream on),
      Event *event = (Event *)handle;
      Stream *stream = stream_of(on);
      require(event->device == stream->device, CUDA_ERROR_INVALID_HANDLE);
      auto time = event->milliseconds = std::make_shared<double>();
      enqueue(stream, "an event", [=] { *time = std::chrono::steady_clock::now().time_since_epoch() / 1.0ms; });
      event->clock = stream->clock;
      event->queries = 0)
ENTRY(cuEventSynchronize, (CUevent event), wait_for(((Event *)event)->clock))
ENTRY(cuEventQuery, (CUevent handle),
      Event *event = (Event *)handle;
      if (++event->queries == QUERIES_BEFORE_PROGRESS) std::thread(run_in_background, event->clock).detach();
      require(reached(event->clock), CUDA_ERROR_NOT_READY);
      wait_for(event->clock))
ENTRY(cuEventElapsedTime, (float *milliseconds, CUevent from, CUevent to),
      Event *start = (Event *)from, *stop = (Event *)to;
      require(start->timed && stop->timed && start->milliseconds && stop->milliseconds, CUDA_ERROR_INVALID_HANDLE);
      require(reached(start->clock) && reached(stop->clock), CUDA_ERROR_NOT_READY);
      *milliseconds = *stop->milliseconds - *start->milliseconds)

CUresult initialise(unsigned) {
    std::lock_guard guard(lock);
    if (!initialised)
        for (int i = 0; i < DEVICES; i++) contexts[i] = {i, new_stream(i)};
    initialised = true;
    return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuGetProcAddress_v2(const char *name, void **address, int version, cuuint64_t,
                             CUdriverProcAddressQueryResult *status) {
    std::string key = name;
    bool other_abi = key == "cuCtxSynchronize" && version >= 13000;
    *address = key == "cuInit" ? (void *)initialise : entries.count(key) && !other_abi ? entries[key] : nullptr;
    if (status) *status = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

// NVRTC calls this when it finds a driver in the process.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

// For the tests

const char *stand_in_take_fault() {
    static std::string taken;
    std::lock_guard guard(lock);
    taken = fault;
    fault.clear();
    return taken.c_str();
}

long stand_in_calls(const char *name) {
    std::lock_guard guard(lock);
    return calls[name];
}

long stand_in_allocations() {
    std::lock_guard guard(lock);
    return allocations.size();
}

long stand_in_shared_allocations() {
    std::lock_guard guard(lock);
    return std::count_if(allocations.begin(), allocations.end(), [](auto &each) { return each.second->file >= 0; });
}

// Queues a callback that plays a kernel of another library. It gets at memory through `stand_in_touch`.
int stand_in_enqueue(CUstream stream, const char *name, void (*callback)()) {
    return entry("stand_in_enqueue", [&] { enqueue(stream_of(stream), name, callback, true); });
}

char *stand_in_touch(uint64_t address, size_t size, bool writes) {
    char *bytes = nullptr;
    entry("stand_in_touch", [&] { bytes = touch(address, size, 1, writes); });
    return bytes;
}
}
