#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

constexpr int kPacksPerThread = 4;

__device__ __forceinline__ float gate(float x) { return __fdividef(1, 1 + __expf(-gelu_logit(x))); }

__global__ void gelu_kernel(floatX* __restrict__ y, float* peak, const floatX* __restrict__ x, int64_t count) {
    Peak seen;
#pragma unroll
    for (int p = 0; p < kPacksPerThread; p++) {
        const int64_t index = ((block_in_grid() * kPacksPerThread + p) * kThreads + thread_in_block()) * kPack;
        if (index >= count) continue;
        Pack values = load(x + index);
        for (int i = 0; i < kPack; i++) values[i] *= gate(values[i]);
        seen.see(store(y + index, values));
    }
    seen.record(peak);
}

// A thread keeps one pack of columns over every `stripes`-th row, and so can sum it on the way.
__global__ void gelu_backward_kernel(floatX* __restrict__ grad, float* partials, float* peak,
                                     const floatX* __restrict__ x, int64_t count, int64_t stride) {
    const int64_t index = thread_in_grid() * kPack;
    Peak seen;
    if (index < stride) {
        Pack sum{};
#pragma unroll 2
        for (int64_t at = index; at < count; at += stride) {
            const Pack inputs = load(x + at);
            Pack grads = load(grad + at);
            for (int i = 0; i < kPack; i++) grads[i] *= gelu_slope(inputs[i], gate(inputs[i]));
            sum += seen.see(store(grad + at, grads));
        }
        store(partials + index, sum);
    }
    seen.record(peak);
}

}  // namespace

void Ops::gelu(MeasuredOut y, In<2> x) {
    launch(state_->stream, gelu_kernel, grid_for(ceil_div(x.size() / kPack, kPacksPerThread)), y.data,
           reset_peak(state_->stream, y.peak), x.data, x.size());
}

void gelu_backward(const Ops::State& s, MeasuredOut grad, const Grad<1>& column_sums, In<2> x) {
    const int64_t stripes = s.stripes(x), stride = stripes * x.shape[1];
    launch(s.stream, gelu_backward_kernel, grid_for(stride / kPack), grad.data, s.scratch<float>(),
           reset_peak(s.stream, grad.peak), x.data, x.size(), stride);
    add_partial_rows(s, {column_sums}, s.scratch<float>(), stripes);
}

}  // namespace llmc
