#include "llmc/device.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <future>
#include <optional>
#include <tuple>

#include "llmc/base/host.h"
#include "llmc/cuda/blas_faults.h"
#include "llmc/cuda/runtime.cuh"
#include "llmc/cuda/telemetry.h"
#include "llmc/ops.h"

namespace llmc {
namespace {

// Small uploads pass through a ring of pinned slots, so that the host can run ahead of the device.
constexpr int kUploadSlots = 8;
constexpr int64_t kUploadSlotBytes = kMiB;

// Which kernels the libraries load depends on the shapes, which the memory plan has yet to choose.
constexpr int64_t kKernelReserve = 512 * kMiB;

constexpr const char* kUseCpuBuild = "to train on the CPU instead, run `make train_gpt2` and use ./train_gpt2";

// Asking for its attributes tells whether this binary holds code for this GPU.
__global__ void empty_kernel() {}

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

// A launcher may have shown each rank its own GPU only.
int find_gpu(int64_t local_rank) {
    int count = 0, driver = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    cudaDriverGetVersion(&driver);
    if (driver == 0) fail("no GPU: the NVIDIA driver is not installed, or not visible here; {}", kUseCpuBuild);
    if (status == cudaErrorInsufficientDriver) {
        fail(
            "the NVIDIA driver supports CUDA {}, and this program was built with CUDA {}; update the driver, or "
            "rebuild with an older toolkit; {}",
            version_text(driver), version_text(CUDART_VERSION), kUseCpuBuild);
    }
    if (status != cudaSuccess || count == 0) {
        fail("no GPU: {}; check nvidia-smi and CUDA_VISIBLE_DEVICES; {}", cudaGetErrorString(status), kUseCpuBuild);
    }
    if (count > 1 && local_rank >= count) {
        fail(
            "this is process {} on its host, and only {} GPUs are visible; start fewer a host, or check -pg and "
            "CUDA_VISIBLE_DEVICES",
            local_rank + 1, count);
    }
    return count == 1 ? 0 : int(local_rank);
}

[[noreturn]] void refuse_products(const char* type, const cudaDeviceProp& gpu, const char* other_way) {
    fail(
        "the {} products of {} can touch illegal memory on the {}; install CUDA 13.2 or later (cuBLAS 13.3) and run "
        "make again, or do without {}: {}",
        type, blas_version(), gpu.name, type, other_way);
}

cudaDeviceProp describe_gpu(int index) {
    cudaDeviceProp gpu{};
    check(cudaGetDeviceProperties(&gpu, index), "describe the GPU");
    if (kPrecision == DType::BF16 && gpu.major < 8) {
        fail(
            "BF16 needs compute capability 8.0 (Ampere), and the {} has {}.{}; use the FP32 build: "
            "make train_gpt2cu PRECISION=FP32",
            gpu.name, gpu.major, gpu.minor);
    }
    if (kPrecision == DType::BF16 && BlasFaults(gpu).bf16)
        refuse_products("BF16", gpu, "make train_gpt2cu PRECISION=FP32");
    return gpu;
}

// cuBLASLt reads these when it starts, and would then compute FP32 products from shorter numbers, whatever -f says.
void drop_precision_overrides() {
    const char* tf32 = getenv("NVIDIA_TF32_OVERRIDE");
    if (tf32 && strcmp(tf32, "0") != 0) unsetenv("NVIDIA_TF32_OVERRIDE");
    unsetenv("CUBLAS_EMULATE_SINGLE_PRECISION");
}

const char* try_to_pin(std::byte* host, int64_t bytes) {
    const cudaError_t status = cudaHostRegister(host, bytes, cudaHostRegisterDefault);
    if (status == cudaSuccess) return nullptr;
    cudaGetLastError();
    return cudaGetErrorName(status);
}

}  // namespace

struct Device::State {
    explicit State(int index) : index(index) {}

    int index;
    cudaDeviceProp gpu = describe_gpu(index);
    std::string name = gpu.name;
    OwnedStream stream;
    HostMemory ring = allocate_host(kUploadSlots * kUploadSlotBytes, "the upload ring");
    std::array<Event, kUploadSlots> slot_sent;
    int next_slot = 0;
    std::optional<Telemetry> telemetry;
    std::shared_future<void> context = std::async(std::launch::async, [this] { create_context(); });

    void create_context() {
        check(cudaSetDevice(index), "create a context");
        cudaFuncAttributes attributes{};
        if (const cudaError_t status = cudaFuncGetAttributes(&attributes, empty_kernel); status != cudaSuccess) {
            fail("this program's kernels do not load on the {}: {}; rebuild it with GPU_COMPUTE_CAPABILITY={}{}",
                 gpu.name, cudaGetErrorString(status), gpu.major, gpu.minor);
        }
        stream = make_stream();
        for (Event& sent : slot_sent) sent = make_event();
        if (const char* error = try_to_pin(ring.get(), kUploadSlots * kUploadSlotBytes))
            notice("CUDA would not pin the upload ring ({}), so each batch waits for the work before it", error);
    }
};

void bind_thread(Device& device) {
    device.state().context.get();
    check(cudaSetDevice(device.state().index), "bind its context");
}

cudaStream_t compute_stream(Device& device) {
    bind_thread(device);
    return device.state().stream.get();
}

int gpu_index(Device& device) { return device.state().index; }
const cudaDeviceProp& properties(Device& device) { return device.state().gpu; }

bool Device::is_host() { return false; }

Device::Device(int64_t local_rank) {
    drop_precision_overrides();
    state_ = std::make_unique<State>(find_gpu(local_rank));
}

Device::~Device() {
    state_->context.wait();
    cudaSetDevice(state_->index);
    if (state_->stream) cudaStreamSynchronize(state_->stream.get());
    unpin(state_->ring.get());
}

const std::string& Device::name() const { return state_->name; }
bool Device::shares_host_memory() const { return state_->gpu.integrated != 0; }

int64_t Device::capacity_bytes() const {
    return shares_host_memory() ? available_host_memory() : int64_t(state_->gpu.totalGlobalMem);
}

int64_t Device::free_bytes() {
    bind_thread(*this);
    // In a shared pool, CUDA counts the page cache as taken.
    if (shares_host_memory()) return available_host_memory();
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "report its free memory");
    return int64_t(free);
}

int64_t Device::reserved_bytes() { return kKernelReserve; }

void Device::require_fp8() const {
    const cudaDeviceProp& gpu = state_->gpu;
    if (10 * gpu.major + gpu.minor >= 89) {
        if (BlasFaults(gpu).fp8) refuse_products("FP8", gpu, "--fp8=0");
        return;
    }
    fail("--fp8 needs compute capability 8.9 (Ada) or later, and the {} has {}.{}; train in BF16, with --fp8=0",
         gpu.name, gpu.major, gpu.minor);
}

std::string Device::telemetry() {
    const cudaDeviceProp& gpu = state_->gpu;
    if (!state_->telemetry) {
        state_->telemetry.emplace(
            fmt::format("{:08x}:{:02x}:{:02x}.0", gpu.pciDomainID, gpu.pciBusID, gpu.pciDeviceID));
    }
    return state_->telemetry->read();
}

std::byte* Device::allocate(int64_t bytes, const char* what) {
    bind_thread(*this);
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        fail("out of GPU memory: {} for {}, with {} free; stop other programs on this GPU, or lower -b",
             format_bytes(bytes), what, format_bytes(free_bytes()));
    }
    check(status, "allocate memory");
    return static_cast<std::byte*>(memory);
}

void Device::release(std::byte* memory) noexcept { cudaFree(memory); }

void Device::zero(void* memory, int64_t bytes) {
    check(cudaMemsetAsync(memory, 0, bytes, compute_stream(*this)), "clear memory");
}

void Device::upload(void* to, const void* host, int64_t bytes) {
    cudaStream_t stream = compute_stream(*this);
    for (int64_t done = 0; done < bytes; done += kUploadSlotBytes) {
        const int64_t part = std::min(kUploadSlotBytes, bytes - done);
        std::byte* slot = state_->ring.get() + state_->next_slot * kUploadSlotBytes;
        cudaEvent_t sent = state_->slot_sent[state_->next_slot].get();
        state_->next_slot = (state_->next_slot + 1) % kUploadSlots;
        check(cudaEventSynchronize(sent), "finish its queued work");
        memcpy(slot, static_cast<const std::byte*>(host) + done, part);
        check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, slot, part, cudaMemcpyHostToDevice, stream),
              "upload");
        check(cudaEventRecord(sent, stream), "record an event");
    }
}

void Device::download(void* host, const void* from, int64_t bytes) {
    check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, compute_stream(*this)), "download");
    synchronize();
}

void Device::synchronize() { check(cudaStreamSynchronize(compute_stream(*this)), "finish its queued work"); }

const char* Device::pin(std::byte* host, int64_t bytes) {
    bind_thread(*this);
    return try_to_pin(host, bytes);
}

void Device::unpin(std::byte* host) noexcept {
    if (cudaHostUnregister(host) != cudaSuccess) cudaGetLastError();
}

struct StreamEvent::State {
    Event event = make_event();

    void record_in(cudaStream_t stream) const { check(cudaEventRecord(event.get(), stream), "record an event"); }
    void hold_up(cudaStream_t stream) const { check(cudaStreamWaitEvent(stream, event.get(), 0), "order two streams"); }
};

StreamEvent::StreamEvent(Device& device) {
    bind_thread(device);
    state_ = std::make_unique<State>();
}

StreamEvent::~StreamEvent() = default;

void Device::record(StreamEvent& event) { event.state().record_in(compute_stream(*this)); }
void Device::wait_for(const StreamEvent& event) { event.state().hold_up(compute_stream(*this)); }

struct CopyStream::State {
    Device& device;
    OwnedStream stream;

    // A CopyStream may pass from one thread to another.
    cudaStream_t bound_stream() const {
        bind_thread(device);
        return stream.get();
    }
};

CopyStream::CopyStream(Device& device) : state_(new State{device, {}}) {
    bind_thread(device);
    state_->stream = make_stream();
}

CopyStream::~CopyStream() { cudaStreamSynchronize(state_->stream.get()); }

void CopyStream::upload(void* to, const void* host, int64_t bytes) {
    check(cudaMemcpyAsync(to, host, bytes, cudaMemcpyHostToDevice, state_->bound_stream()), "upload");
}

void CopyStream::download(void* host, const void* from, int64_t bytes) {
    check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, state_->bound_stream()), "download");
}

void CopyStream::copy_on_host(void* to, const void* from, int64_t bytes) {
    using Copy = std::tuple<void*, const void*, size_t>;
    const auto run = [](void* data) {
        const std::unique_ptr<Copy> copy(static_cast<Copy*>(data));
        std::apply(memcpy, *copy);
    };
    cudaStream_t stream = state_->bound_stream();
    check(cudaLaunchHostFunc(stream, run, new Copy(to, from, bytes)), "queue a copy");
}

void CopyStream::record(StreamEvent& event) { event.state().record_in(state_->bound_stream()); }
void CopyStream::wait_for(const StreamEvent& event) { event.state().hold_up(state_->bound_stream()); }

void CopyStream::wait() { check(cudaStreamSynchronize(state_->bound_stream()), "finish a copy"); }

ProfiledRange::ProfiledRange(const char* name) { nvtxRangePushA(name); }
ProfiledRange::~ProfiledRange() { nvtxRangePop(); }

}  // namespace llmc
