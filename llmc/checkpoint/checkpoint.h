// One step's model and state files, opened and checked against each other.
#pragma once
#include "llmc/checkpoint/run_folder.h"
#include "llmc/checkpoint/state_file.h"

namespace llmc {

struct Checkpoint {
    // Checks all but the arrays' content, which is verified as it loads.
    Checkpoint(const RunFolder& folder, int64_t step);

    // The weights with the most precision, and those to compute with in `precision`.
    const StoredArray& exact_weights() const;
    const StoredArray& working_weights(DType precision) const;

    // Reads every byte.
    void verify() const;

    ModelFile model;
    StoredArray model_weights;
    StateFile state;  // rank 0's, with every rank's ranges
};

// With the checksums that a state file beside it has for it.
ModelFile open_checked_model(const std::string& path);

// The newest complete model of a run, likewise.
ModelFile newest_model(const RunFolder& folder);

}  // namespace llmc
