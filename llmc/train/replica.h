// One rank's copy of a model: its weights on a device, the memory of its passes and, in training, its optimizer.
#pragma once
#include <utility>

#include "llmc/optim/optimizer.h"
#include "llmc/train/options.h"
#include "llmc/train/story.h"

namespace llmc {

class Replica {
public:
    // `sharding` is of what is trained: the network's parameters, or adapters for it.
    // `build` gets the weights. The ops are made first, so that their libraries load in the meantime.
    Replica(Comm& comm, std::unique_ptr<Network> network, const Sharding& sharding, const RunShape& shape,
            const Options& options, const std::function<ModelState()>& build);

    // What it will allocate. That is what --dry-run prints, and how an unset -b or -r is chosen.
    static MemoryPlan plan(Network& network, const Sharding& sharding, const RunShape& shape, const Options& options);

    Ops& ops() { return ops_; }
    const OptimizerArrays& arrays() const { return arrays_; }

    // A batch may have any shape with no more tokens than the planned one.

    // Adds the batch's losses to a total, and `scale` times their gradient to the gradients. The first micro-batch of a
    // step overwrites the gradients instead, so they never need zeroing. In the last, the ranks add theirs up.
    void forward_and_backward(const Batch& batch, const MicroBatch& micro, float scale);

    // That total, which starts again from 0, and the sum of the squares of this rank's share of the gradients.
    std::array<double, 2> take_losses_and_squared_gradients();

    // With --dpo: the sums over the pairs that were trained on since the last call.
    Preferences take_preferences() { return std::exchange(preferences_, {}); }

    void update(const OptimizerStep& step);

    // -log of the probability that the model gives each target.
    std::vector<float> losses(const Batch& batch);

    // The logits after `tokens`, which follow the `past` tokens that earlier calls left in the cache.
    std::vector<float> next_logits(const std::vector<int32_t>& tokens, int64_t past);

    // The same for a cache of several sequences. The first starts one of them anew. The second takes a token for each
    // of the first B, at the batch's positions, and gives their logits one row after the other.
    std::vector<float> prompt_logits(const std::vector<int32_t>& prompt, int64_t sequence);
    std::vector<float> step_logits(const Batch& batch) { return generate(batch, std::nullopt); }

    // A GPU has several kernels for some ops. This times them on one batch of random tokens.
    KernelChoices tune();

private:
    PassPlace place(int64_t first_byte = 0);
    std::vector<float> generate(const Batch& batch, std::optional<int64_t> prompted_sequence);

    Device& device_;
    std::unique_ptr<Network> network_;
    RunShape shape_;
    Ops ops_;
    ModelState state_;
    DeviceBuffer activations_, rotations_, totals_;
    OptimizerArrays arrays_;
    std::optional<Adapters> adapters_;
    std::optional<Optimizer> optimizer_;
    double beta_;
    Preferences preferences_;
};

// Random tokens, the same on every call.
Batch random_batch(int64_t B, int64_t T, int64_t V);

}  // namespace llmc
