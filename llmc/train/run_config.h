// The options, checked against each other and against the model, with what follows from them.
#pragma once
#include "llmc/checkpoint/checkpoint.h"
#include "llmc/tokenizer/tokenizer.h"
#include "llmc/train/model_source.h"
#include "llmc/train/replica.h"

namespace llmc {

// Where a rank runs.
struct Placement {
    ProcessGroup& group;
    int64_t local_rank = 0;     // among its host's ranks; this picks the GPU
    int64_t ranks_on_host = 1;  // they share its memory
};

struct RunConfig {
    RunConfig(Options asked, const Story& story, const Placement& placement, const Checkpoint* resumed = nullptr);
    RunConfig(const RunConfig&) = delete;

    // The step of the checkpoint in -o that this run goes on from, if it does.
    std::optional<int64_t> own_checkpoint() const {
        return resumed && parent.empty() ? std::optional(resumed->state.record.step) : std::nullopt;
    }

    // The most that a rank has in a step.
    int64_t sequences_per_rank() const { return ceil_div(tokens_per_step / shape.T, group.size()); }

    // The number of ranks that the run began with. They decide its data order and its validation batches.
    int64_t starting_ranks() const;

    // Chooses -b, -r, -z, --state and --offload where they are open, and fails unless the run fits. With --dry-run it
    // prints the plan.
    void fit_memory(int64_t free_bytes, bool shares_host_memory = false);

    const Options options;
    const Story& story;
    const Placement placement;
    ProcessGroup& group = placement.group;
    const Checkpoint* resumed;  // null for a fresh run
    std::string parent;         // with --from, the folder of `resumed`, which is then not this run's
    const StartingModel start;
    const std::optional<StoredModel>& file = start.file;
    const ParameterLayout& layout = start.layout;
    const ModelTraits& traits = start.traits;
    Sharding sharding;
    RunShape shape;
    int64_t tokens_per_step;
    uint32_t seed = uint32_t(options.seed.value_or(kDefaultSeed));
    DType precision = build_precision(), save_precision;
    TransferSettings transfer;
    MemoryPlan memory;
};

// A run starts from a checkpoint (-y 1), from a model file (-e FILE), or from a seed (-e d12).
ModelState build_state(Comm& comm, const RunConfig& run);

inline Replica open_replica(Comm& comm, const RunConfig& run) {
    return {comm,         run.story.network(without_adapters(run.layout.shape())),
            run.sharding, run.shape,
            run.options,  [&] { return build_state(comm, run); }};
}

// The one that --tokenizer names, or else the first beside the model, beside the data, or here.
Tokenizer find_tokenizer(const RunConfig& run);

}  // namespace llmc
