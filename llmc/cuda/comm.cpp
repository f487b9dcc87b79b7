// Collectives through NCCL, on a stream of their own.
#include "llmc/comm.h"

#include <nccl.h>

#include <cstdlib>
#include <future>
#include <thread>

#include "llmc/base/host.h"
#include "llmc/cuda/runtime.cuh"

namespace llmc {
namespace {

// The plan always holds this much for NCCL, so that a dry run, which cannot measure it, chooses as the run will.
constexpr int64_t kReservedBytes = kGiB;
constexpr std::chrono::seconds kAbortDeadline{5};

void check_nccl(ncclResult_t status, const char* doing) {
    if (status == ncclSuccess) return;
    fail("NCCL failed to {}: {}: {}; run with NCCL_DEBUG=WARN to learn more", doing, ncclGetErrorString(status),
         ncclGetLastError(nullptr));
}

ncclDataType_t nccl_type(const Array& values) { return values.dtype == DType::BF16 ? ncclBfloat16 : ncclFloat; }

// Whether the list starts with one equal shard for each rank, in order. NCCL has faster collectives for that.
bool starts_with_equal_shards(const std::vector<Shard>& shards, int64_t ranks) {
    if (int64_t(shards.size()) < ranks) return false;
    for (int64_t r = 0; r < ranks; r++) {
        const Shard& shard = shards[r];
        if (shard.owner != r || shard.range.size() != shards[0].range.size() ||
            shard.range.begin != shards[0].range.begin + r * shard.range.size())
            return false;
    }
    return true;
}

// NCCL_HOSTID is how NCCL itself is told that ranks are on different hosts.
void require_own_gpu(Device& device, ProcessGroup& group) {
    const cudaDeviceProp& gpu = properties(device);
    const char* host = getenv("NCCL_HOSTID");
    const int64_t sharing = group.count_alike(
        fmt::format("{} {:x}:{:x}:{:x}", host ? host : host_name(), gpu.pciDomainID, gpu.pciBusID, gpu.pciDeviceID));
    if (sharing == 1) return;
    fail(
        "{} ranks would share one {}, and each needs its own; start fewer on a host, or check -pg and "
        "CUDA_VISIBLE_DEVICES",
        sharing, gpu.name);
}

}  // namespace

struct Comm::State {
    Device& device;
    ProcessGroup& group;
    OwnedStream stream;
    Event computed = make_event(), before_latest = make_event(), latest = make_event();
    std::shared_future<Owned<ncclComm_t, ncclCommAbort>> starting{};

    // Runs `calls` as one collective, behind the compute work so far.
    template <class Calls>
    void queue(Calls calls) try {
        ncclComm_t comm = starting.get().get();
        ncclResult_t earlier = ncclSuccess;
        check_nccl(ncclCommGetAsyncError(comm, &earlier), "report its state");
        check_nccl(earlier, "reach the other ranks");
        check(cudaEventRecord(computed.get(), compute_stream(device)), "record an event");
        check(cudaStreamWaitEvent(stream.get(), computed.get(), 0), "order two streams");
        check_nccl(ncclGroupStart(), "begin a collective");
        calls(comm, stream.get());
        check_nccl(ncclGroupEnd(), "run a collective");
        std::swap(before_latest, latest);
        check(cudaEventRecord(latest.get(), stream.get()), "record an event");
    } catch (const Error&) {
        // Unwinding would free memory, and so wait for a collective that may never end.
        group.abort(current_failure());
    }
};

// The user's own settings win.
void Comm::prepare(bool /*under_mpirun*/) {
    // NVLS leaves the sums to the NVLink switch, whose order of adding may change from call to call.
    if (!getenv("NCCL_ALGO")) setenv("NCCL_NVLS_ENABLE", "0", /*overwrite=*/0);
    // Otherwise NCCL allocates its buffers in the first step, when the memory has been given out.
    setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);
}

int64_t Comm::reserved_bytes() { return kReservedBytes; }

Comm::Comm(Device& device, ProcessGroup& group) : device_(device), group_(group) {
    if (group.alone()) return;
    require_own_gpu(device, group);
    bind_thread(device);
    std::vector<ncclUniqueId> id(1);
    if (group.is_root()) check_nccl(ncclGetUniqueId(id.data()), "start");
    id = values_in<ncclUniqueId>(group.broadcast(bytes_of(id)));

    // With the highest priority, its few blocks get onto a GPU that the backward pass keeps full.
    int lowest = 0, highest = 0;
    cudaStream_t stream = nullptr;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "create a stream");
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
    state_.reset(new State{device, group, OwnedStream(stream)});
    state_->starting = std::async(std::launch::async, [&device, &group, id] {
        bind_thread(device);
        ncclComm_t comm = nullptr;
        check_nccl(ncclCommInitRank(&comm, int(group.size()), id[0], int(group.rank())), "join the other ranks");
        return Owned<ncclComm_t, ncclCommAbort>(comm);
    });
}

void Comm::connect() {
    if (!state_) return;
    const ProcessGroup::Waiting waiting(group_);
    state_->starting.get();
}

// ncclCommDestroy would wait for a rank that has failed, so the communicator is aborted. Even that can block, on NCCL's
// proxy thread. By now the run is saved, so the process goes on without it, and skips the libraries' exit handlers.
Comm::~Comm() {
    if (!state_) return;
    std::packaged_task<void()> abort([state = state_.release(), gpu = gpu_index(device_)] {
        // NCCL ends by going back to the thread's GPU, and on GPU 0 that would open a context in another rank's memory.
        cudaSetDevice(gpu);
        delete state;
    });
    const std::future<void> aborted = abort.get_future();
    std::thread thread(std::move(abort));
    const bool in_time = aborted.wait_for(kAbortDeadline) == std::future_status::ready;
    in_time ? thread.join() : thread.detach();
    if (in_time) return;
    notice("NCCL did not shut down within {} s, and is left behind", kAbortDeadline.count());
    on_exit(
        [](int status, void* /*unused*/) {
            fflush(nullptr);
            _Exit(status);
        },
        nullptr);
}

std::string Comm::describe() const {
    int version = 0;
    ncclGetVersion(&version);
    return fmt::format("NCCL {}.{}", version / 10000, version / 100 % 100);
}

void Comm::all_reduce(const Array& values) {
    state_->queue([&](ncclComm_t comm, cudaStream_t stream) {
        check_nccl(ncclAllReduce(values.data, values.data, values.count, nccl_type(values), ncclSum, comm, stream),
                   "all-reduce");
    });
}

void Comm::reduce_scatter(const Array& values, const std::vector<Shard>& shards) {
    state_->queue([&](ncclComm_t comm, cudaStream_t stream) {
        const bool even = starts_with_equal_shards(shards, group_.size());
        if (even) {
            check_nccl(ncclReduceScatter(values.at(shards[0].range.begin), values.at(shards[group_.rank()].range.begin),
                                         shards[0].range.size(), nccl_type(values), ncclSum, comm, stream),
                       "reduce-scatter");
        }
        for (size_t i = even ? group_.size() : 0; i < shards.size(); i++) {
            std::byte* data = values.at(shards[i].range.begin);
            check_nccl(ncclReduce(data, data, shards[i].range.size(), nccl_type(values), ncclSum, int(shards[i].owner),
                                  comm, stream),
                       "reduce");
        }
    });
}

void Comm::all_gather(const Array& values, const std::vector<Shard>& shards) {
    state_->queue([&](ncclComm_t comm, cudaStream_t stream) {
        const bool even = starts_with_equal_shards(shards, group_.size());
        if (even) {
            check_nccl(ncclAllGather(values.at(shards[group_.rank()].range.begin), values.at(shards[0].range.begin),
                                     shards[0].range.size(), nccl_type(values), comm, stream),
                       "all-gather");
        }
        for (size_t i = even ? group_.size() : 0; i < shards.size(); i++) {
            std::byte* data = values.at(shards[i].range.begin);
            check_nccl(ncclBroadcast(data, data, shards[i].range.size(), nccl_type(values), int(shards[i].owner), comm,
                                     stream),
                       "broadcast");
        }
    });
}

void Comm::wait(bool for_the_latest_too) {
    if (!state_) return;
    const Event& last = for_the_latest_too ? state_->latest : state_->before_latest;
    check(cudaStreamWaitEvent(compute_stream(device_), last.get(), 0), "order two streams");
}

}  // namespace llmc
