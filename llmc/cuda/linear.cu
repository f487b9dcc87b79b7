// cuBLASLt is column-major, so it sees each of our row-major matrices as its transpose.
// With x (N, I), w (O, I) and y (N, O):
//   y  = x w^T    a = w transposed, b = x               m = O, n = N, k = I
//   dx = dy w     a = w,            b = dy              m = I, n = N, k = O
//   dw = dy^T x   a = x,            b = dy transposed   m = I, n = O, k = N
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

__global__ void add_to_gradient_kernel(GradSink grad, const float* values, int64_t count) {
    const int64_t index = thread_in_grid() * kPack;
    if (index < count) grad.add(index, load(values + index));
}

Gemm forward_product(Out<2> y, In<2> x, const Linear<In>& w) {
    Gemm gemm{true, false, y.shape[1], y.shape[0], x.shape[1], w.weight.data, x.data, y.data, kPrecision};
    gemm.bias = w.bias.data;
    if (gemm.bias) gemm.epilogue = CUBLASLT_EPILOGUE_BIAS;
    return gemm;
}

Gemm input_gradient_product(Out<2> dx, In<2> dy, const Linear<In>& w) {
    return {false, false, dx.shape[1], dx.shape[0], dy.shape[1], w.weight.data, dy.data, dx.data, kPrecision};
}

// The bias gradient has its own kernel: as an epilogue it costs up to a third of the product, and cannot accumulate.
void add_parameter_gradients(const Ops::State& s, const Linear<Grad>& dw, In<2> dy, In<2> x) {
    if (dw.bias.data) add_column_sums(s, dw.bias, dy);
    Gemm gemm{false, true, x.shape[1], dy.shape[1], x.shape[0], x.data, dy.data, dw.weight.data, DType::FP32};
    gemm.accumulate = dw.weight.dtype == DType::FP32;
    if (gemm.accumulate) return s.blas().run(gemm);
    // The library would round a BF16 sum to nearest, and so drop every small contribution.
    gemm.d = s.scratch<float>();
    s.blas().run(gemm);
    const int64_t count = gemm.m * gemm.n;
    launch(s.stream, add_to_gradient_kernel, grid_for(count / kPack), GradSink(dw.weight), s.scratch<float>(), count);
}

}  // namespace

void Ops::linear(Out<2> y, In<2> x, const Linear<In>& w) { state_->blas().run(forward_product(y, x, w)); }

void Ops::linear_gelu(Out<2> y, Out<2> pre, In<2> x, const Linear<In>& w) {
    Gemm fused = forward_product(y, x, w);
    fused.epilogue = fused.bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    fused.aux = pre.data;
    if (state_->config.gelu_fusion >= 1 && state_->blas().try_run(fused)) return;
    linear(pre, x, w);
    gelu(y, pre);
}

void Ops::linear_backward(Out<2> dx, const Linear<Grad>& dw, In<2> dy, In<2> x, const Linear<In>& w) {
    add_parameter_gradients(*state_, dw, dy, x);
    state_->blas().run(input_gradient_product(dx, dy, w));
}

void Ops::gelu_linear_backward(Out<2> dpre, const Linear<Grad>& dw, In<2> dy, In<2> x, In<2> pre, const Linear<In>& w) {
    add_parameter_gradients(*state_, dw, dy, x);
    const Gemm plain = input_gradient_product(dpre, dy, w);
    Gemm fused = plain;
    fused.epilogue = CUBLASLT_EPILOGUE_DGELU;
    fused.aux = pre.data;
    if (state_->config.gelu_fusion >= 2 && state_->blas().try_run(fused)) return;
    state_->blas().run(plain);
    gelu_backward(*state_, dpre, pre);
}

}  // namespace llmc
