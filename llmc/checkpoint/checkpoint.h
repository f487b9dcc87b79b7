// One step's model and state files, opened and checked against each other.
#pragma once
#include "llmc/checkpoint/run_folder.h"
#include "llmc/checkpoint/state_file.h"

namespace llmc {

struct Checkpoint {
    // Checks all but the arrays' content, which is verified as it loads.
    Checkpoint(const RunFolder& folder, int64_t step, const LayoutOf& layout_of);

    // The other ranks leave those checks to rank 0, so that P ranks need not open P files each. They open the model and
    // rank 0's state first, and then only the states that hold what they own.
    static Checkpoint begin_opening(const RunFolder& folder, int64_t step, const LayoutOf& layout_of) {
        return {folder, step, layout_of, 1};
    }
    void finish_opening(const RunFolder& folder, const Sharding& sharding);

    // The same checkpoint with every rank's file open.
    Checkpoint whole() const { return {RunFolder(folder_of(model.path())), state.record.step, layout_of_}; }

    // The weights with the most precision, and those to compute with in `precision`.
    const StoredArray& exact_weights() const;
    const StoredArray& working_weights(DType precision) const;

    // Reads every byte.
    void verify() const;

    ModelFile model;
    StoredArray model_weights;
    StateFile state;  // rank 0's, with the sections of every file that is open

private:
    Checkpoint(const RunFolder& folder, int64_t step, const LayoutOf& layout_of, int64_t ranks);
    void add_sections_of(const RunFolder& folder, int64_t rank);

    LayoutOf layout_of_;
};

// Opens a model file, with its checksums if a state file lies beside it.
ModelFile open_checked_model(const std::string& path, const LayoutOf& layout_of);

// The newest complete model of a run, likewise.
ModelFile newest_model(const RunFolder& folder, const LayoutOf& layout_of);

}  // namespace llmc
