// LoRA's products, in the column-major terms that linear.cu explains. A part is some columns of y, dy and u.
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

Factor columns_of(In<2> matrix, int64_t first, bool transposed = false) {
    return {matrix.data + first, transposed, cuda_type(kPrecision), nullptr, matrix.shape[1]};
}

}  // namespace

void Ops::adapt(Out<2> y, Out<2> u, In<2> x, const Adapter& adapter) {
    const int64_t N = x.shape[0], R = adapter.b.shape[1];
    state_->blas().run(
        {u.shape[1], N, x.shape[1], {adapter.a.data, true}, {x.data}, u.data, kPrecision, adapter.scale});
    adapter.for_each_part([&](int64_t r, int64_t o, int64_t outputs) {
        Gemm product{outputs, N, R, {adapter.b.data + o * R, true}, columns_of(u, r), y.data + o, kPrecision, 1, 1};
        product.d_stride = y.shape[1];
        state_->blas().run(product);
    });
}

// The two gradients are small, so they go through the scratch in FP32, whatever type their sums have.
void Ops::adapt_backward(Out<2> dx, Out<2> du, const Grad<2>& da, const Grad<2>& db, In<2> dy, In<2> u, In<2> x,
                         const Adapter& adapter) {
    State& s = *state_;
    const int64_t N = x.shape[0], I = x.shape[1], U = u.shape[1], R = adapter.b.shape[1];
    float* sums = s.scratch<float>();
    adapter.for_each_part([&](int64_t r, int64_t o, int64_t outputs) {
        Gemm product{R,           N,          outputs,      {adapter.b.data + o * R}, columns_of(dy, o),
                     du.data + r, kPrecision, adapter.scale};
        product.d_stride = U;
        s.blas().run(product);
        s.blas().run({R, outputs, N, columns_of(u, r), columns_of(dy, o, true), sums + o * R, DType::FP32});
    });
    add_to_gradient(s.stream, GradSink(db), as_array(Span<float>{sums, {adapter.b.size()}}));
    s.blas().run({I, U, N, {x.data}, {du.data, true}, sums, DType::FP32});
    add_to_gradient(s.stream, GradSink(da), as_array(Span<float>{sums, {adapter.a.size()}}));
    s.blas().run({I, N, U, {adapter.a.data}, {du.data}, dx.data, kPrecision, 1, 1});
}

}  // namespace llmc
