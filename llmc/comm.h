// The third part of a back end's contract: collectives on its arrays. They are NCCL's on a GPU, and MPI's on a CPU.
//
// A collective starts once the compute work that was queued before it is done, and runs beside what is queued
// after it, until wait(). Every rank must make the same calls in the same order, and a rank alone makes none.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "llmc/device.h"
#include "llmc/ranks/process_group.h"

namespace llmc {

// A range of an array, and the rank that owns it.
struct Shard {
    Range range;
    int64_t owner;
};

class Comm {
public:
    // Fails, with the remedy, if this build cannot join ranks that were started that way. It may set the library's
    // environment variables, so it comes before any thread starts.
    static void prepare(bool under_mpirun);

    // What the memory plan leaves to the library.
    static int64_t reserved_bytes();

    // The library starts in the background until a collective needs it.
    Comm(Device& device, ProcessGroup& group);
    ~Comm();

    // Returns when the library has started, and has allocated its buffers.
    void connect();

    Device& device() const { return device_; }
    ProcessGroup& group() const { return group_; }
    std::string describe() const;

    // Every rank gets the sum, with the same bits.
    void all_reduce(const Array& values);

    // Each shard's owner gets its sum, in place. The other ranks' copies stay as they are.
    void reduce_scatter(const Array& values, const std::vector<Shard>& shards);

    // Every rank gets each shard from its owner.
    void all_gather(const Array& values, const std::vector<Shard>& shards);

    // Compute work that is queued from now on waits for the collectives so far, or for all but the latest.
    void wait(bool for_the_latest_too = true);

private:
    struct State;
    Device& device_;
    ProcessGroup& group_;
    std::unique_ptr<State> state_;
};

}  // namespace llmc
