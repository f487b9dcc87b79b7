#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

LLMC_INLINE float gate(float x) { return 1 / (1 + exp_approx(-gelu_logit(x))); }

}  // namespace

LLMC_VECTORIZED void gelu_row(float* y, const float* x, int64_t count) {
    for (int64_t i = 0; i < count; i++) y[i] = x[i] * gate(x[i]);
}

LLMC_VECTORIZED void gelu_backward_row(float* grad, const float* x, int64_t count) {
    for (int64_t i = 0; i < count; i++) grad[i] *= gelu_slope(x[i], gate(x[i]));
}

void Ops::gelu(MeasuredOut y, In<2> x) {
    parallel_ranges(x.size(), kTaskElements,
                    [&](int64_t begin, int64_t end) { gelu_row(y.data + begin, x.data + begin, end - begin); });
}

}  // namespace llmc
