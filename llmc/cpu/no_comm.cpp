// Takes the place of a back end's collectives in a build that lacks their library.
#include "llmc/comm.h"

namespace llmc {
namespace {

[[noreturn]] void refuse() {
    fail_usage(
        "this build trains in one process, because it has no {}; install that ({}), and run make again without {}",
        Device::is_host() ? "MPI" : "NCCL", Device::is_host() ? "libopenmpi-dev" : "libnccl-dev",
        Device::is_host() ? "NO_USE_MPI" : "NO_MULTI_GPU");
}

}  // namespace

struct Comm::State {};

void Comm::prepare(bool /*under_mpirun*/) { refuse(); }
int64_t Comm::reserved_bytes() { return 0; }

Comm::Comm(Device& device, ProcessGroup& group) : device_(device), group_(group) {}
Comm::~Comm() = default;

void Comm::connect() {}
std::string Comm::describe() const { return ""; }
void Comm::all_reduce(const Array& /*values*/) { refuse(); }
void Comm::reduce_scatter(const Array& /*values*/, const std::vector<Shard>& /*shards*/) { refuse(); }
void Comm::all_gather(const Array& /*values*/, const std::vector<Shard>& /*shards*/) { refuse(); }
void Comm::wait(bool /*for_the_latest_too*/) {}

}  // namespace llmc
