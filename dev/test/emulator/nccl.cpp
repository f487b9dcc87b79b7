// NCCL between processes on one host, through shared memory. Like the real one, it waits for ever for a rank that is
// gone. With EMULATED_NVLS=1 it prefers NVLS, whose sums differ from run to run.
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "dev/test/emulator/emulator.h"
#include "llmc/base/numeric.h"

namespace {

constexpr int kMostRanks = 8, kEveryRank = -1;
constexpr size_t kPartElements = 1 << 16;

struct Shared {
    std::atomic<bool> ready;
    pthread_barrier_t barrier;
    float switch_error;        // the same for all ranks, and another in each run
    size_t calls[kMostRanks];  // a digest of each rank's current call
    float parts[kMostRanks][kPartElements];
};

}  // namespace

struct EmulatedComm {
    Shared* shared;
    int ranks, rank;
};

namespace {

bool is_off(const char* variable) { return getenv(variable) && getenv(variable) == std::string("0"); }

bool uses_nvls() {
    const char* algorithms = getenv("NCCL_ALGO");
    return emulator::number_setting("NVLS", 0) && !is_off("NCCL_NVLS_ENABLE") &&
           (!algorithms || algorithms == std::string("NVLS"));
}

bool allocate_buffers() {
    static const bool allocated = emulator::take_memory("NCCL_MIB");
    return allocated;
}

size_t size_of(ncclDataType_t type) { return type == ncclFloat ? 4 : 2; }

// Sums the `from` of rank `source`, or of every rank, into the `to` of rank `target`, or of every rank.
struct Transfer {
    EmulatedComm comm;
    const void* from;
    void* to;
    size_t count;
    ncclDataType_t type;
    int source, target;

    float get(size_t i) const {
        return type == ncclFloat ? static_cast<const float*>(from)[i]
                                 : to_float(static_cast<const llmc::bf16*>(from)[i]);
    }

    void receive(size_t first, size_t part) const {
        for (size_t i = 0; i < part; i++) {
            float sum = comm.shared->parts[std::max(source, 0)][i];
            for (int r = 1; r < comm.ranks && source == kEveryRank; r++) sum += comm.shared->parts[r][i];
            if (source == kEveryRank) sum *= 1 + comm.shared->switch_error;
            if (type == ncclFloat) {
                static_cast<float*>(to)[first + i] = sum;
            } else {
                static_cast<llmc::bf16*>(to)[first + i] = llmc::round_to<llmc::bf16>(sum);
            }
        }
    }

    void run() const {
        Shared& shared = *comm.shared;
        for (size_t first = 0; first < count; first += kPartElements) {
            const size_t part = std::min(kPartElements, count - first);
            shared.calls[comm.rank] = ((count * 16 + source + 1) * 16 + target + 1) * 2 + type;
            for (size_t i = 0; i < part && (source == kEveryRank || source == comm.rank); i++)
                shared.parts[comm.rank][i] = get(first + i);
            pthread_barrier_wait(&shared.barrier);
            if (shared.calls[comm.rank] != shared.calls[0])
                emulator::misuse("ranks that make different collective calls");
            if (target == kEveryRank || target == comm.rank) receive(first, part);
            pthread_barrier_wait(&shared.barrier);
        }
        if (target == kEveryRank && emulator::number_setting("FAULTY_RANK", -1) == comm.rank)
            *static_cast<char*>(to) ^= 1;
    }
};

ncclResult_t queue(cudaStream_t stream, const Transfer& transfer) {
    if (!allocate_buffers()) return ncclSystemError;
    if (transfer.count == 0) emulator::misuse("an empty collective");
    emulator::require_device_memory(transfer.from, transfer.count * size_of(transfer.type));
    emulator::require_device_memory(transfer.to, transfer.count * size_of(transfer.type));
    emulator::queue(stream, [transfer] { transfer.run(); });
    return ncclSuccess;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) { return result == ncclSuccess ? "no error" : "system error"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "emulated"; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclGetVersion(int* version) {
    *version = 0;
    return ncclSuccess;
}

// The memory is an unnamed file of rank 0's, so nothing outlives the processes.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    const int file = memfd_create("emulated NCCL", 0);
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
    return ftruncate(file, sizeof(Shared)) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
    const int file = open(id.internal, O_RDWR);
    if (file < 0 || ranks > kMostRanks) return ncclSystemError;
    auto* shared = static_cast<Shared*>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    if (rank == 0) {
        pthread_barrierattr_t attributes;
        pthread_barrierattr_init(&attributes);
        pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_barrier_init(&shared->barrier, &attributes, ranks);
        shared->switch_error = uses_nvls() ? 0x1p-23F * float(1 + getpid() % 4096) : 0;
        shared->ready = true;
    }
    while (!shared->ready) usleep(1000);
    pthread_barrier_wait(&shared->barrier);
    if (is_off("NCCL_RUNTIME_CONNECT") && !allocate_buffers()) return ncclSystemError;
    *comm = new EmulatedComm{shared, ranks, rank};
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    emulator::require_bound_thread();  // the real one would open a context on the thread's GPU
    while (emulator::number_setting("NCCL_ABORT_HANGS", 0) == 1) pause();
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/,
                           ncclComm_t comm, cudaStream_t stream) {
    return queue(stream, {*comm, from, to, count, type, kEveryRank, kEveryRank});
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return queue(stream, {*comm, from, to, count, type, kEveryRank, root});
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return queue(stream, {*comm, from, to, count, type, root, kEveryRank});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count_each, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    for (int r = 0; r < comm->ranks; r++)
        ncclReduce(static_cast<const char*>(from) + r * count_each * size_of(type), to, count_each, type, op, r, comm,
                   stream);
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count_each, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    for (int r = 0; r < comm->ranks; r++)
        ncclBroadcast(from, static_cast<char*>(to) + r * count_each * size_of(type), count_each, type, r, comm, stream);
    return ncclSuccess;
}
