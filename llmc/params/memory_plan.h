// What a run will allocate, worked out before it allocates anything.
#pragma once
#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "llmc/base/numeric.h"

namespace llmc {

// What lies in host memory: nothing; the master and the moments; those and the gradients.
enum class Offload { None, Optimizer, All };
inline const char* name_of(Offload offload) { return std::array{"none", "optimizer", "all"}[int(offload)]; }

// What is kept for each parameter beside the working weight, and where.
struct StateFormat {
    bool master = false;        // an FP32 copy of a BF16 weight
    DType dtype = DType::FP32;  // of the gradient and both moments

    Offload offload = Offload::None;

    static constexpr StateFormat lean() { return {false, DType::BF16}; }
    bool is_lean() const { return dtype == DType::BF16; }
};

// What the backward pass computes again instead of keeping. Each level includes those before it.
enum class Recompute { Nothing, Gelu, Norms, Blocks };

// Whether the layers' products run in FP8, and how often their weights are quantised, which changes no result.
enum class Fp8 { Off, EachProduct, EachStep };

// The choices that decide a run's memory.
struct RunShape {
    int64_t B = 0, T = 0;
    Recompute recompute = Recompute::Gelu;
    StateFormat state;
    bool trains = true;  // without it there are no gradients and no optimizer
    int64_t window = 0;  // tokens in the cache of keys and values, for sampling
    Fp8 fp8 = Fp8::Off;

    int64_t zero_stage = 0;
    bool exact_gelu = false;
    int64_t sequences = 1;  // in that cache

    RunShape with(int64_t new_B, Recompute new_recompute) const {
        return {new_B, T, new_recompute, state, trains, window, fp8, zero_stage, exact_gelu, sequences};
    }
};

// Which of those choices the user has left to the trainer.
struct OpenChoices {
    int64_t most_tokens = 0;  // in a micro-batch, if the trainer chooses B; else 0
    bool recompute = false;
    bool smaller_batch = false;  // B is only a default, which may be split if it does not fit
    bool lean = false, offload = false, zero_stage = false;
};

struct MemoryPlan {
    int64_t weights = 0, gradients = 0, optimizer = 0, activations = 0, workspace = 0;  // on the device
    int64_t host = 0;                                                                   // offloaded

    int64_t total() const { return weights + gradients + optimizer + activations + workspace; }
};

using Planner = std::function<MemoryPlan(const RunShape&)>;

// What one rank has to plan with.
struct MemoryLimits {
    int64_t device = 0, host = 0;  // bytes; host is 0 where offloading gains nothing
    int64_t ranks = 1;
    const char* lean_flags = nullptr;  // that ask for lean state; null in a build that has none
};

// One search over -z, -r, -b, --state and --offload.
class MemoryBudget {
public:
    // `sequences_per_step` is one rank's; 0 means one micro-batch, whatever B is.
    MemoryBudget(Planner planner, const MemoryLimits& limits, int64_t sequences_per_step)
        : planner_(std::move(planner)), limits_(limits), sequences_per_step_(sequences_per_step) {}

    bool fits(const RunShape& shape) const;

    // A shape that differs from `wanted` in open choices only. If none fits, it is the one to report. A resumed run
    // keeps its `earlier` B, -r and -z if they still fit, because others would change the last digits.
    RunShape choose(const RunShape& wanted, const OpenChoices& open, const std::optional<RunShape>& earlier = {}) const;

    // Fails unless the shape fits, and says what it needs, what is free, and which flags would fit.
    void require(const RunShape& shape) const;

    // What --dry-run prints.
    std::string report(const RunShape& shape, const OpenChoices& open) const;

private:
    int64_t sequences(const RunShape& shape) const { return sequences_per_step_ > 0 ? sequences_per_step_ : shape.B; }
    std::vector<StateFormat> formats(StateFormat wanted, const OpenChoices& open) const;
    std::vector<RunShape> with_each_stage(const RunShape& shape, const OpenChoices& open) const;
    RunShape fastest(const RunShape& wanted, const OpenChoices& open) const;
    int64_t largest_batch(RunShape shape, int64_t limit) const;
    std::optional<RunShape> nearest_that_fits(const RunShape& wanted) const;
    std::string state_flags(const RunShape& shape, const RunShape& wanted) const;

    Planner planner_;
    MemoryLimits limits_;
    int64_t sequences_per_step_;
};

// The smallest batch that covers the sequences in no more micro-batches than B does.
constexpr int64_t evened_batch(int64_t sequences, int64_t B) { return ceil_div(sequences, ceil_div(sequences, B)); }

constexpr int64_t kMaxMicroBatchTokens = int64_t{1} << 26;

}  // namespace llmc
