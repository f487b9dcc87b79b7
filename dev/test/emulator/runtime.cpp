// The CUDA runtime, strict where a real one is often forgiving by luck: work waits until somebody
// waits for it, new memory is NaN, and the host cannot touch device memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "dev/test/emulator/emulator.h"

struct EmulatedGraph {
    std::vector<std::function<void()>> work;
};

struct EmulatedStream {
    EmulatedGraph* capture = nullptr;  // takes the work instead, while it is there
    std::deque<std::function<void()>> pending;
    uint64_t finished = 0;
    bool computes = false, waits = false;
    const char* copies = "";  // "uploads" or "downloads", once it has made one

    // The offload ring's streams are the ones that copy and wait for events, and run no kernel.
    std::string role() const { return computes ? "compute" : waits ? copies : ""; }
};

struct EmulatedEvent {
    cudaStream_t stream = nullptr;
    uint64_t position = 0;
    std::shared_ptr<double> time = nullptr;
};

namespace emulator {
namespace {

using Ranges = std::map<const char*, size_t>;

std::recursive_mutex mutex;
Ranges allocations, pinned;
std::set<cudaStream_t> streams;
std::map<const void*, size_t> shared_allowance;
std::set<const void*> loaded_kernels;
size_t allocated = 0, taken_by_libraries = 0;
double elapsed = 0;
int runs_under_way = 0;

// A process uses one GPU, and each of its threads has to choose that one.
int process_device = 0;
thread_local int thread_device = 0;

// Printed at exit if EMULATED_REPORT is set, for tests of how memory is used.
struct Report {
    size_t peak = 0, peak_pinned = 0, uploads = 0, uploaded = 0, pageable_uploads = 0, graph_launches = 0;
    size_t pageable_downloads = 0;

    ~Report() {
        if (!number_setting("REPORT", 0)) return;
        fprintf(stderr,
                "emulator: peak=%zu peak_pinned=%zu uploads=%zu uploaded=%zu pageable_uploads=%zu graph_launches=%zu "
                "pageable_downloads=%zu\n",
                peak, peak_pinned, uploads, uploaded, pageable_uploads, graph_launches, pageable_downloads);
    }
} report;

bool within(const Ranges& ranges, const void* memory, size_t bytes) {
    const auto* start = static_cast<const char*>(memory);
    auto range = ranges.upper_bound(start);
    return range != ranges.begin() && (--range, start + bytes <= range->first + range->second);
}

// An allocation's last, partial page is shared with the sanitizer's red zone, and stays open.
void protect(const char* memory, size_t bytes, int access) {
    mprotect(const_cast<char*>(memory), bytes - bytes % getpagesize(), access);
}

void run_until(cudaStream_t stream, uint64_t position) {
    if (stream->finished >= position) return;
    const auto protect_all = [](int access) {
        for (const auto& [memory, bytes] : allocations) protect(memory, bytes, access);
    };
    if (runs_under_way++ == 0) protect_all(PROT_READ | PROT_WRITE);
    for (; stream->finished < position; stream->finished++) {
        stream->pending.front()();
        stream->pending.pop_front();
    }
    if (--runs_under_way == 0) protect_all(PROT_NONE);
}

uint64_t end_of(cudaStream_t stream) { return stream->finished + stream->pending.size(); }

size_t capacity() { return number_setting("MEMORY_MIB", 81920) << 20; }
bool is_hopper() { return number_setting("CAPABILITY", 90) == 90; }
size_t shared_capacity() { return number_setting("CAPABILITY", 90) < 80 ? kSm75SharedBytes : kMostSharedBytes; }
size_t mebibytes(const char* name) { return number_setting(name, 0) << 20; }
size_t free_memory() { return capacity() - mebibytes("CONTEXT_MIB") - taken_by_libraries - allocated; }

}  // namespace

void require_bound_thread() {
    if (thread_device != process_device) misuse("a thread that uses another GPU than its process");
}

bool take_memory(const char* name) {
    const std::lock_guard lock(mutex);
    if (mebibytes(name) > free_memory()) return false;
    taken_by_libraries += mebibytes(name);
    return true;
}

void return_memory(const char* name) {
    const std::lock_guard lock(mutex);
    taken_by_libraries -= mebibytes(name);
}

std::string setting(const char* name, const char* otherwise) {
    const char* value = getenv((std::string("EMULATED_") + name).c_str());
    return value ? value : otherwise;
}

int64_t number_setting(const char* name, int64_t otherwise) {
    const std::string value = setting(name, "");
    return value.empty() ? otherwise : std::stol(value);
}

void misuse(const char* what) {
    fprintf(stderr, "emulator: %s\n", what);
    abort();
}

void queue(cudaStream_t stream, std::function<void()> work) {
    const std::lock_guard lock(mutex);
    require_bound_thread();
    if (streams.count(stream) == 0) misuse("work on the default stream, or on a destroyed one");
    if (stream->capture) return stream->capture->work.push_back(std::move(work));
    stream->pending.push_back(std::move(work));
}

void spend(double milliseconds) { elapsed += milliseconds; }

void require_device_memory(const void* memory, size_t bytes) {
    const std::lock_guard lock(mutex);
    if (!within(allocations, memory, bytes)) misuse("bytes outside any device allocation");
}

cudaError_t load_kernel() { return number_setting("KERNELS_LOAD", 1) ? cudaSuccess : cudaErrorNoKernelImageForDevice; }

cudaError_t allow_shared_memory(const void* kernel, size_t bytes) {
    shared_allowance[kernel] = bytes;
    return bytes <= (is_hopper() ? kHopperSharedBytes : shared_capacity()) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t queue_kernel(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> thread) {
    const bool valid = config.gridDim.x > 0 && config.gridDim.x <= INT32_MAX && config.blockDim.x > 0 &&
                       config.blockDim.x <= 1024 &&
                       config.dynamicSmemBytes <= std::max(size_t{48} * 1024, shared_allowance[kernel]);
    const bool clustered = config.numAttrs > 0;
    const bool fits = clustered ? is_hopper() && config.attrs->val.clusterDim.x == kClusterBlocks &&
                                      config.gridDim.x % kClusterBlocks == 0
                                : config.dynamicSmemBytes <= shared_capacity();
    if (!valid || !fits) return cudaErrorInvalidValue;
    const std::lock_guard lock(mutex);
    if (loaded_kernels.insert(kernel).second && !take_memory("KERNEL_MIB")) return cudaErrorMemoryAllocation;
    if (streams.count(config.stream)) config.stream->computes = true;
    queue(config.stream, [config, clustered, thread = std::move(thread)] {
        clustered ? run_clusters(config, thread) : run_grid(config, thread);
        spend(0.1);
    });
    return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

const char* cudaGetErrorName(cudaError_t error) {
    constexpr const char* kNames[] = {"cudaSuccess",
                                      "cudaErrorInvalidValue",
                                      "cudaErrorMemoryAllocation",
                                      "cudaErrorInsufficientDriver",
                                      "cudaErrorNoDevice",
                                      "cudaErrorNoKernelImageForDevice"};
    return kNames[error];
}

const char* cudaGetErrorString(cudaError_t error) {
    constexpr const char* kTexts[] = {"no error",       "invalid argument", "out of memory",
                                      "driver too old", "no device",        "no kernel image"};
    return kTexts[error];
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
    *version = int(number_setting("DRIVER", CUDART_VERSION));
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
    if (number_setting("DRIVER", CUDART_VERSION) < CUDART_VERSION) return cudaErrorInsufficientDriver;
    *count = int(number_setting("GPUS", 1));
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    const auto capability = int(number_setting("CAPABILITY", 90));
    *properties = {{},
                   capacity(),
                   shared_capacity(),
                   capability / 10,
                   capability % 10,
                   kMultiprocessors,
                   int(number_setting("INTEGRATED", 0)),
                   0,
                   1 + device,
                   0};
    snprintf(properties->name, sizeof properties->name, "%s", setting("NAME", "emulated GPU").c_str());
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    const std::lock_guard lock(mutex);
    process_device = thread_device = device;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    const std::lock_guard lock(mutex);
    *total = capacity();
    *free = free_memory();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
    const std::lock_guard lock(mutex);
    require_bound_thread();
    if (bytes > free_memory() || posix_memalign(memory, getpagesize(), bytes) != 0) {
        return cudaErrorMemoryAllocation;
    }
    memset(*memory, 0xff, std::min(bytes, size_t{4} << 20));  // filling whole workspaces would be slow
    protect(static_cast<char*>(*memory), bytes, PROT_NONE);
    allocations[static_cast<char*>(*memory)] = bytes;
    report.peak = std::max(report.peak, allocated += bytes);
    return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
    const std::lock_guard lock(mutex);
    for (cudaStream_t stream : streams) run_until(stream, end_of(stream));
    const auto allocation = allocations.find(static_cast<char*>(memory));
    if (allocation == allocations.end()) misuse("cudaFree of what cudaMalloc did not give");
    protect(allocation->first, allocation->second, PROT_READ | PROT_WRITE);
    allocated -= allocation->second;
    allocations.erase(allocation);
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void* host, size_t bytes, unsigned /*flags*/) {
    const std::lock_guard lock(mutex);
    require_bound_thread();
    if (!number_setting("PINNING", 1)) return cudaErrorInvalidValue;
    size_t total = bytes;
    for (const auto& range : pinned) total += range.second;
    if (total >> 10 >= size_t(number_setting("PINNED_KIB", INT64_MAX))) return cudaErrorMemoryAllocation;
    pinned[static_cast<char*>(host)] = bytes;
    report.peak_pinned = std::max(report.peak_pinned, total);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* host) {
    const std::lock_guard lock(mutex);
    return pinned.erase(static_cast<char*>(host)) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
    require_device_memory(memory, bytes);
    queue(stream, [=] { memset(memory, value, bytes); });
    stream->computes = true;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    const std::lock_guard lock(mutex);
    const bool upload = kind == cudaMemcpyHostToDevice;
    require_device_memory(upload ? to : from, bytes);
    queue(stream, [=] { memcpy(to, from, bytes); });
    const bool pageable = kind != cudaMemcpyDeviceToDevice && !within(pinned, upload ? from : to, bytes);
    if (upload) {
        report.uploads++;
        report.uploaded += bytes;
        report.pageable_uploads += size_t(pageable);
    }
    if (!upload && !stream->computes) report.pageable_downloads += size_t(pageable);
    stream->copies = upload ? "uploads" : "downloads";
    // EMULATED_EARLY=uploads or =downloads runs those as soon as their events allow, and all else as late as ever.
    if (pageable || stream->role() == setting("EARLY", "none")) run_until(stream, end_of(stream));
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* data) {
    const std::lock_guard lock(mutex);
    queue(stream, [=] { function(data); });
    if (stream->role() == setting("EARLY", "none")) run_until(stream, end_of(stream));
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
    const std::lock_guard lock(mutex);
    require_bound_thread();
    streams.insert(*stream = new EmulatedStream);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = *greatest = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
    return cudaStreamCreateWithFlags(stream, flags);
}

// EMULATED_IGNORED_WAIT=compute>uploads makes the first stream ignore the second's events, and host>downloads makes the
// host's wait return at once. Tests use it to show that they would notice a missing wait.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
    const std::lock_guard lock(mutex);
    stream->waits = true;
    queue(stream, [stream, recorded = *event] {
        if (!streams.count(recorded.stream)) return;
        if (stream->role() + ">" + recorded.stream->role() == setting("IGNORED_WAIT", "")) return;
        const double before = elapsed;
        run_until(recorded.stream, recorded.position);
        if (number_setting("STREAMS_OVERLAP", 0)) elapsed = before;
    });
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    const std::lock_guard lock(mutex);
    if (stream->capture) misuse("a wait for a stream that is being captured");
    if ("host>" + stream->role() != setting("IGNORED_WAIT", "")) run_until(stream, end_of(stream));
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    const std::lock_guard lock(mutex);
    run_until(stream, end_of(stream));
    streams.erase(stream);
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
    *event = new EmulatedEvent{nullptr, 0, flags & cudaEventDisableTiming ? nullptr : std::make_shared<double>()};
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    const std::lock_guard lock(mutex);
    if (stream->capture) misuse("an event in a stream that is being captured");
    if (event->time) queue(stream, [time = event->time] { *time = elapsed; });
    *event = {stream, end_of(stream), event->time};
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    const std::lock_guard lock(mutex);
    if (event->stream) run_until(event->stream, event->position);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (!start->time || !end->time || end->stream->finished < end->position) return cudaErrorInvalidValue;
    *milliseconds = float(*end->time - *start->time);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

// EMULATED_GRAPHS=refused fails every capture, and =incomplete loses a graph's last kernel.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
    const std::lock_guard lock(mutex);
    stream->capture = new EmulatedGraph;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    const std::lock_guard lock(mutex);
    std::unique_ptr<EmulatedGraph> captured(stream->capture);
    stream->capture = nullptr;
    if (setting("GRAPHS", "") == "refused") return cudaErrorInvalidValue;
    if (setting("GRAPHS", "") == "incomplete") captured->work.pop_back();
    *graph = captured.release();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long /*flags*/) {
    *executable = new EmulatedGraph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    report.graph_launches++;
    for (const auto& work : executable->work) queue(stream, work);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }
