// A run's checkpoints by step and by validation loss: RUN@STEP and RUN@best.
#pragma once
#include "llmc/checkpoint/run_folder.h"
#include "llmc/checkpoint/standing.h"
#include "llmc/train/options.h"

namespace llmc {

struct RunStep {
    RunFolder folder;
    int64_t step;
};

// Nothing if `name` is a path that exists, or is not a folder's followed by @. Fails, with the steps that the run has,
// if it lacks that one. With `needs_state`, only a whole checkpoint will do, and a bare folder means its newest.
std::optional<RunStep> find_step(const std::string& name, bool needs_state = false);

// The validation losses up to the checkpoint of `step` that compare with its own.
std::map<int64_t, double> validation_losses(const RunFolder& folder, int64_t step);

// Of equal losses, the earliest.
std::optional<ValidatedStep> lowest_of(const std::map<int64_t, double>& losses);

// Of all the steps that were validated up to the newest checkpoint, saved or not.
std::optional<ValidatedStep> best_step(const RunFolder& folder);

// With --keep-best, it holds what the folder knows of its checkpoints' losses.
Retention retention_of(const Options& options, const RunFolder* folder);

}  // namespace llmc
