// One step's model and state files, opened and checked against each other.
#pragma once
#include "llmc/checkpoint/run_folder.h"
#include "llmc/checkpoint/state_file.h"

namespace llmc {

struct Checkpoint {
    // Checks all but the arrays' content, which is verified as it loads.
    Checkpoint(const RunFolder& folder, int64_t step);

    // For a rank that leaves those checks to rank 0, so that P ranks need not open P files each: first the model and
    // rank 0's state, and then as many of the other states as hold what this rank owns.
    static Checkpoint begin_opening(const RunFolder& folder, int64_t step) { return {folder, step, 1}; }
    void finish_opening(const RunFolder& folder, const Sharding& sharding);

    // The weights with the most precision, and those to compute with in `precision`.
    const StoredArray& exact_weights() const;
    const StoredArray& working_weights(DType precision) const;

    // Reads every byte.
    void verify() const;

    ModelFile model;
    StoredArray model_weights;
    StateFile state;  // rank 0's, with the ranges of every file that is open

private:
    Checkpoint(const RunFolder& folder, int64_t step, int64_t ranks);
    void add_ranges_of(const RunFolder& folder, int64_t rank);
};

// With the checksums that a state file beside it has for it.
ModelFile open_checked_model(const std::string& path);

// The newest complete model of a run, likewise.
ModelFile newest_model(const RunFolder& folder);

}  // namespace llmc
