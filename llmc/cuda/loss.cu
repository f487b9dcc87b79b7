// Softmax, cross-entropy and its gradient in one kernel. Probabilities never reach memory.
#include <algorithm>

#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

// Large blocks keep few rows in flight, so a second pass over memory finds its row in the L2 cache.
constexpr int kMostLossThreads = 512, kLossDepth = 4;
constexpr size_t kReductionBytes = 1024;  // of shared memory

// A block a row. `dlogits` is null, or the logits themselves. With `Stashes`, the row waits for the second pass in
// shared memory, where each thread reads back only what it wrote.
//
// Instructions bound this kernel as much as memory does. So exp(x - max) is 2^(x log2(e) - shift), two instructions,
// and the loops over whole packs test nothing: the padding and the target are dealt with after them.
template <bool Stashes>
__global__ void __launch_bounds__(kMostLossThreads, 2)
    cross_entropy_kernel(float* losses, floatX* dlogits, const floatX* logits, const int32_t* targets, int V, int width,
                         float scale, const float* weights) {
    const int64_t n = block_in_grid();
    const int first = thread_in_block() * kPack, stride = threads_in_block() * kPack, target = targets[n];
    const int whole = V / kPack * kPack;  // the columns in packs that hold no padding
    const floatX* row = logits + n * width;
    floatX* stash = &shared_memory<floatX>();
    // These are read before the barriers, after which other threads overwrite them.
    const float target_logit = target >= 0 && first == 0 ? to_float(row[target]) : 0;
    const int last_column = whole + thread_in_block();
    const float last_logit = last_column < V ? to_float(row[last_column]) : -INFINITY;

    // One pass finds both the maximum and the sum, which is rescaled whenever the maximum grows.
    float shift = fmaxf(Max::kIdentity, last_logit * kLog2e), sum = fast_exp2(fmaf(last_logit, kLog2e, -shift));
    const auto add = [&](int column, const Pack& values) {
        if (Stashes) store(stash + column, values);
        float largest = values[0];
        for (int i = 1; i < kPack; i++) largest = fmaxf(largest, values[i]);
        const float before = shift;
        shift = fmaxf(shift, largest * kLog2e);
        sum *= fast_exp2(before - shift);
        for (int i = 0; i < kPack; i++) sum += fast_exp2(fmaf(values[i], kLog2e, -shift));
    };
    for_each_pack<kLossDepth>(first, whole, stride, add, row);
    const float row_shift = block_reduce<Max>(shift);
    const float row_sum = block_reduce<Sum>(sum * fast_exp2(shift - row_shift));
    if (first == 0) losses[n] = target < 0 ? 0 : logf(row_sum) + fmaf(-target_logit, kLog2e, row_shift) / kLog2e;
    if (!dlogits) return;

    dlogits += n * width;
    if (weights) scale *= weights[n];
    const float factor = target < 0 ? 0 : scale / row_sum;
    const auto scaled_probability = [&](float logit) { return fast_exp2(fmaf(logit, kLog2e, -row_shift)) * factor; };
    const auto write = [&](int column, Pack values) {
        for (int i = 0; i < kPack; i++) values[i] = scaled_probability(values[i]);
        store(dlogits + column, values);
    };
    for_each_pack<kLossDepth>(first, whole, stride, write, Stashes ? stash : row);
    for (int column = last_column; column < width; column += threads_in_block()) {
        dlogits[column] = round_to<floatX>(column < V ? scaled_probability(last_logit) : 0);
    }
    __syncthreads();
    if (target >= 0 && first == 0) dlogits[target] = round_to<floatX>(scaled_probability(target_logit) - scale);
}

// The tuner's candidates overwrite the logits, so each is given these instead.
__global__ void made_up_logits_kernel(floatX* logits, int64_t count) {
    const int64_t index = thread_in_grid();
    if (index < count) logits[index] = round_to<floatX>(float(mix64(index) % 1024) / 64);
}

void run_loss(cudaStream_t stream, bool stashes, Span<float> losses, floatX* dlogits, In<2> logits,
              Span<const int32_t> targets, int64_t V, float scale, const float* weights) {
    const int64_t width = logits.shape[1];
    const int threads = int(std::min<int64_t>(kMostLossThreads, round_up(width / kPack, kWarp)));
    launch(stream, stashes ? cross_entropy_kernel<true> : cross_entropy_kernel<false>,
           {logits.shape[0], threads, stashes ? width * sizeof(floatX) : 0}, losses.data, dlogits, logits.data,
           targets.data, int(V), int(width), scale, weights);
}

}  // namespace

void Ops::cross_entropy(Span<float> losses, In<2> logits, Span<const int32_t> targets, int64_t V) {
    run_loss(state_->stream, false, losses, nullptr, logits, targets, V, 0, nullptr);
}

void Ops::cross_entropy_with_gradient(Span<float> losses, Out<2> logits, Span<const int32_t> targets, int64_t V,
                                      float scale, const float* host_weights) {
    float* weights = host_weights ? state_->scratch<float>() : nullptr;
    if (weights) state_->device.upload(weights, host_weights, losses.bytes());
    // Stashing reads memory once, but leaves room for fewer rows in flight.
    const bool fits =
        logits.shape[1] * sizeof(floatX) + kReductionBytes <= properties(state_->device).sharedMemPerBlockOptin;
    const auto run = [&](int index) {
        run_loss(state_->stream, fits && index == 0, losses, logits.data, logits, targets, V, scale, weights);
    };
    const auto make_up_logits = [&](int /*index*/) {
        launch(state_->stream, made_up_logits_kernel, grid_for(logits.size()), logits.data, logits.size());
    };
    state_->tuner.run(fmt::format("loss {}x{}", logits.shape[0], logits.shape[1]),
                      {fits ? 2 : 1, run, {as_array(logits), as_array(losses)}, make_up_logits});
}

}  // namespace llmc
