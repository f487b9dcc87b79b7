#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

// The loss comes from the logits, not from the probability, which may underflow.
LLMC_VECTORIZED float row_loss(const floatX* logits, int32_t target, int64_t V) {
    const float largest = max_of(logits, V), gap = largest - load(logits[target]);
    return logf(sum_of(V, [&](int64_t i) { return exp_approx(load(logits[i]) - largest); })) + gap;
}

// `exps` is room for V floats.
LLMC_VECTORIZED float row_loss_and_gradient(floatX* __restrict logits, float* __restrict exps, int32_t target,
                                            int64_t V, float scale) {
    const float largest = max_of(logits, V), gap = largest - load(logits[target]);
    for (int64_t i = 0; i < V; i++) exps[i] = exp_approx(load(logits[i]) - largest);
    const float sum = sum_of(V, [&](int64_t i) { return exps[i]; }), factor = scale / sum;
    for (int64_t i = 0; i < V; i++) store(logits[i], exps[i] * factor);
    store(logits[target], exps[target] * factor - scale);
    return logf(sum) + gap;
}

}  // namespace

void Ops::cross_entropy(Span<float> losses, In<2> logits, Span<const int32_t> targets, int64_t V) {
    const int64_t width = logits.shape[1];
    for_each_row(logits.shape[0], width, [&](int64_t n) {
        losses.data[n] = targets.data[n] < 0 ? 0 : row_loss(logits.data + n * width, targets.data[n], V);
    });
}

void Ops::cross_entropy_with_gradient(Span<float> losses, Out<2> logits, Span<const int32_t> targets, int64_t V,
                                      float scale, const float* host_weights) {
    const int64_t width = logits.shape[1];
    for_each_row(logits.shape[0], width, [&](int64_t n) {
        thread_local Scratch scratch;
        floatX* row = logits.data + n * width;
        const bool ignored = targets.data[n] < 0;
        const float row_scale = host_weights ? scale * host_weights[n] : scale;
        losses.data[n] = ignored ? 0 : row_loss_and_gradient(row, scratch.get(V), targets.data[n], V, row_scale);
        std::fill(ignored ? row : row + V, row + width, floatX{});
    });
}

void Ops::output_layer(const OutputLayer& o) {
    linear(o.logits, o.x, {o.w, {}});
    cross_entropy_with_gradient(o.losses, o.logits, o.targets, o.V, o.scale);
    linear_backward(o.dx, o.dw, o.logits, o.x, o.w);
}

}  // namespace llmc
