#include "llmc/base/convert.h"
#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

template <bool Exact>
LLMC_INLINE void activate(floatX* y, const floatX* x, int64_t count) {
    for (int64_t i = 0; i < count; i++) store(y[i], mlp_activation<Exact>(load(x[i]), Sigmoid()));
}

template <bool Exact>
LLMC_INLINE void apply_slope(floatX* dx, const float* dy, const floatX* x, int64_t count) {
    for (int64_t i = 0; i < count; i++) store(dx[i], dy[i] * mlp_activation_slope<Exact>(load(x[i]), Sigmoid()));
}

}  // namespace

LLMC_VECTORIZED void gelu_row(floatX* y, const floatX* x, int64_t count, bool exact) {
    exact ? activate<true>(y, x, count) : activate<false>(y, x, count);
}

LLMC_VECTORIZED void gelu_backward_row(floatX* dx, const float* dy, const floatX* x, int64_t count, bool exact) {
    exact ? apply_slope<true>(dx, dy, x, count) : apply_slope<false>(dx, dy, x, count);
}

void Ops::gelu(OperandOut y, In<2> x) {
    parallel_ranges(x.size(), kTaskElements, [&](int64_t begin, int64_t end) {
        gelu_row(y.data + begin, x.data + begin, end - begin, state_->exact_gelu);
    });
}

void Ops::gelu_backward(OperandOut d, const Grad<1>& dbias, In<2> x) {
    parallel_ranges(x.size(), kTaskElements, [&](int64_t begin, int64_t end) {
        float dy[kTaskElements];
        convert(array_of(dy, end - begin), array_of(d.data + begin, end - begin));
        gelu_backward_row(d.data + begin, dy, x.data + begin, end - begin, state_->exact_gelu);
    });
    add_bias_gradient(dbias, d);
}

}  // namespace llmc
