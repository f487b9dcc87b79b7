#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

__device__ __forceinline__ float gate(float x) { return __fdividef(1, 1 + __expf(-gelu_logit(x))); }

__global__ void gelu_kernel(floatX* y, const floatX* x, int64_t count) {
    const int64_t index = thread_in_grid() * kPack;
    if (index >= count) return;
    Pack values = load(x + index);
    for (int i = 0; i < kPack; i++) values[i] *= gate(values[i]);
    store(y + index, values);
}

__global__ void gelu_backward_kernel(floatX* grad, const floatX* x, int64_t count) {
    const int64_t index = thread_in_grid() * kPack;
    if (index >= count) return;
    const Pack inputs = load(x + index);
    Pack grads = load(grad + index);
    for (int i = 0; i < kPack; i++) grads[i] *= gelu_slope(inputs[i], gate(inputs[i]));
    store(grad + index, grads);
}

}  // namespace

void Ops::gelu(Out<2> y, In<2> x) {
    launch(state_->stream, gelu_kernel, grid_for(x.size() / kPack), y.data, x.data, x.size());
}

void gelu_backward(const Ops::State& s, Out<2> grad, In<2> x) {
    launch(s.stream, gelu_backward_kernel, grid_for(x.size() / kPack), grad.data, x.data, x.size());
}

}  // namespace llmc
