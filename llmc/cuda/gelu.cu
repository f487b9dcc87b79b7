#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

constexpr int kPacksPerThread = 4;

template <bool Exact>
__global__ void gelu_kernel(floatX* y, const floatX* x, int64_t count) {
    constexpr int64_t kStride = int64_t{kThreads} * kPack;
    const int64_t begin = block_in_grid() * kPacksPerThread * kStride, end = begin + kPacksPerThread * kStride;
    const auto apply = [&](int64_t at, Pack values) {
        for (int i = 0; i < kPack; i++) values[i] = mlp_activation<Exact>(values[i], FastSigmoid());
        store(y + at, values);
    };
    for_each_pack<kPacksPerThread>(begin + thread_in_block() * kPack, end < count ? end : count, kStride, apply, x);
}

// A thread keeps one pack of columns over the rows that lie `stride` elements apart, and so can sum it on the way.
template <bool Exact>
__global__ void gelu_backward_kernel(floatX* grad, float* partials, const floatX* x, int64_t count, int64_t stride) {
    const int64_t index = thread_in_grid() * kPack;
    if (index >= stride) return;
    Pack sum{};
    const auto apply = [&](int64_t at, Pack grads, const Pack& inputs) {
        for (int i = 0; i < kPack; i++) grads[i] *= mlp_activation_slope<Exact>(inputs[i], FastSigmoid());
        sum += store(grad + at, grads);
    };
    for_each_pack<3>(index, count, stride, apply, grad, x);
    store(partials + index, sum);
}

}  // namespace

void gelu_forward(Ops::State& s, OperandOut y, In<2> x, bool for_backward) {
    if (y.amax) return s.fp8.write_input(y, x, for_backward);
    const auto kernel = s.config.exact_gelu ? gelu_kernel<true> : gelu_kernel<false>;
    launch(s.stream, kernel, grid_for(ceil_div(x.size() / kPack, kPacksPerThread)), y.data, x.data, x.size());
}

// On its own, the GELU is usually a recomputation, which the backward product reads next.
void Ops::gelu(OperandOut y, In<2> x) { gelu_forward(*state_, y, x, true); }

void Ops::gelu_backward(OperandOut d, const Grad<1>& dbias, In<2> x) {
    State& s = *state_;
    float* partials = s.scratch<float>();
    if (d.amax) return add_partial_rows(s, {dbias}, partials, s.fp8.write_gradient(d, x, partials));
    const int64_t stripes = s.stripes(x), stride = stripes * x.shape[1];
    const auto kernel = s.config.exact_gelu ? gelu_backward_kernel<true> : gelu_backward_kernel<false>;
    launch(s.stream, kernel, grid_for(stride / kPack), d.data, partials, x.data, x.size(), stride);
    add_partial_rows(s, {dbias}, partials, stripes);
}

}  // namespace llmc
