// Collectives through MPI. It makes progress only inside its own calls, so a second thread makes them.
#include "llmc/comm.h"

#include <algorithm>
#include <future>
#include <utility>

#include "llmc/ranks/mpi_library.h"

namespace llmc {
namespace {

// MPI counts in int, and needs a buffer of its own for each part.
constexpr int64_t kPartElements = 1 << 24;

void add_bf16(void* in, void* in_out, int* count, MPI_Datatype* /*type*/) {  // NOLINT(readability-non-const-parameter)
    const auto* values = static_cast<const bf16*>(in);
    auto* sums = static_cast<bf16*>(in_out);
    for (int i = 0; i < *count; i++) sums[i] = round_to<bf16>(to_float(sums[i]) + to_float(values[i]));
}

// MPI has no BF16, so those values travel as integers with an addition of our own. It rounds each sum, as NCCL does.
MPI_Datatype type_of(const Array& values) { return values.dtype == DType::FP32 ? MPI_FLOAT : MPI_UINT16_T; }

MPI_Op addition_for(const Array& values) {
    static MPI_Op for_bf16 = [] {
        MPI_Op op = MPI_OP_NULL;
        mpi::check(MPI_Op_create(add_bf16, /*commute=*/1, &op), "define an addition");
        return op;
    }();
    return values.dtype == DType::FP32 ? MPI_SUM : for_bf16;
}

// Calls send(data, count, owner) on every part of every shard.
template <class Send>
void in_parts(const Array& values, const std::vector<Shard>& shards, Send send) {
    for (const Shard& shard : shards) {
        for (int64_t done = 0; done < shard.range.size(); done += kPartElements) {
            mpi::check(send(values.at(shard.range.begin + done),
                            int(std::min(kPartElements, shard.range.size() - done)), int(shard.owner)),
                       "exchange an array");
        }
    }
}

}  // namespace

struct Comm::State {
    std::shared_future<void> before_latest, latest;

    void queue(std::function<void()> work) {
        before_latest = latest;
        latest = std::async(std::launch::async, [previous = latest, work = std::move(work)]() mutable {
            if (previous.valid()) std::exchange(previous, {}).get();
            work();
        });
    }
};

void Comm::prepare(bool under_mpirun) {
    if (under_mpirun) return;
    fail_usage(
        "the CPU build's ranks talk through MPI; start them with `mpirun -np N`, without --gpus, or use "
        "./train_gpt2cu; -pn 1 trains alone");
}

int64_t Comm::reserved_bytes() { return 0; }

Comm::Comm(Device& device, ProcessGroup& group) : device_(device), group_(group), state_(std::make_unique<State>()) {}
Comm::~Comm() = default;

void Comm::connect() {}

std::string Comm::describe() const { return "MPI"; }

void Comm::all_reduce(const Array& values) {
    state_->queue([values] {
        in_parts(values, {{{0, values.count}, 0}}, [&](void* data, int count, int /*owner*/) {
            return MPI_Allreduce(MPI_IN_PLACE, data, count, type_of(values), addition_for(values), MPI_COMM_WORLD);
        });
    });
}

void Comm::reduce_scatter(const Array& values, const std::vector<Shard>& shards) {
    state_->queue([values, shards, rank = group_.rank()] {
        in_parts(values, shards, [&](void* data, int count, int owner) {
            return MPI_Reduce(owner == rank ? MPI_IN_PLACE : data, owner == rank ? data : nullptr, count,
                              type_of(values), addition_for(values), owner, MPI_COMM_WORLD);
        });
    });
}

void Comm::all_gather(const Array& values, const std::vector<Shard>& shards) {
    state_->queue([values, shards] {
        in_parts(values, shards, [&](void* data, int count, int owner) {
            return MPI_Bcast(data, count, type_of(values), owner, MPI_COMM_WORLD);
        });
    });
}

void Comm::wait(bool for_the_latest_too) {
    const std::shared_future<void>& last = for_the_latest_too ? state_->latest : state_->before_latest;
    if (last.valid()) last.get();
}

}  // namespace llmc
