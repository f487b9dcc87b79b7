#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

LLMC_VECTORIZED void normalize_row(const NormActivations& a, const NormWeights& w, int64_t n) {
    const int64_t C = a.x.shape[1];
    const floatX *x = a.x.data + n * C, *gain = w.gain.data, *bias = w.bias.data;
    floatX* y = a.y.data + n * C;
    const float mean = w.centers ? sum_of(C, [&](int64_t c) { return load(x[c]); }) / float(C) : 0;
    const auto centred = [&](int64_t c) { return load(x[c]) - mean; };
    const float variance = sum_of(C, [&](int64_t c) { return centred(c) * centred(c); }) / float(C);
    const float rstd = 1 / sqrtf(variance + w.epsilon);
    if (bias) {
        for (int64_t c = 0; c < C; c++) store(y[c], centred(c) * rstd * load(gain[c]) + load(bias[c]));
    } else {
        for (int64_t c = 0; c < C; c++) store(y[c], centred(c) * rstd * load(gain[c]));
    }
    a.stats.data[2 * n] = mean;
    a.stats.data[2 * n + 1] = rstd;
}

// Adds row n's part to dx, and to the gain's and the bias's partial sums, which `sums` holds in that order.
LLMC_VECTORIZED void normalize_row_backward(floatX* __restrict dx, float* __restrict sums, const floatX* dy,
                                            const NormActivations& a, const NormWeights& w, int64_t n) {
    const int64_t C = a.x.shape[1];
    const floatX *x = a.x.data + n * C, *gain = w.gain.data;
    const float mean = a.stats.data[2 * n], rstd = a.stats.data[2 * n + 1];
    const auto normal = [&](int64_t c) { return (load(x[c]) - mean) * rstd; };
    const auto dnormal = [&](int64_t c) { return load(dy[c]) * load(gain[c]); };
    const float shift = w.centers ? sum_of(C, dnormal) / float(C) : 0;
    const float stretch = sum_of(C, [&](int64_t c) { return dnormal(c) * normal(c); }) / float(C);
    for (int64_t c = 0; c < C; c++) store(dx[c], load(dx[c]) + (dnormal(c) - shift - normal(c) * stretch) * rstd);
    for (int64_t c = 0; c < C; c++) sums[c] += load(dy[c]) * normal(c);
    if (!w.bias.data) return;
    for (int64_t c = 0; c < C; c++) sums[C + c] += load(dy[c]);
}

// It lasts until this thread's next call.
const floatX* dropped_row(In<2> values, const Dropout& dropout, int64_t n) {
    const int64_t C = values.shape[1];
    if (!dropout.is_on()) return values.data + n * C;
    thread_local Scratch scratch;
    auto* row = scratch.get<floatX>(C);
    dropout_row(row, values.data + n * C, C, dropout, n);
    return row;
}

}  // namespace

void Ops::layernorm(const NormActivations& a, const NormWeights& w) {
    for_each_row(a.x.shape[0], a.x.shape[1], [&](int64_t n) { normalize_row(a, w, n); });
}

void Ops::add_layernorm(const NormActivations& a, In<2> residual, In<2> branch, const NormWeights& w,
                        const Dropout& dropout) {
    const int64_t C = a.x.shape[1];
    for_each_row(a.x.shape[0], C, [&](int64_t n) {
        store_sum(a.x.data + n * C, residual.data + n * C, dropped_row(branch, dropout, n), C);
        normalize_row(a, w, n);
    });
}

void Ops::layernorm_backward(OperandOut dx, const NormGradients& dw, In<2> dy, const NormActivations& a,
                             const NormWeights& w) {
    const int64_t C = dx.shape[1];
    add_over_rows({dw.gain, dw.bias}, dx.shape, [&](float* sums, int64_t n) {
        std::fill_n(dx.data + n * C, C, floatX{});
        normalize_row_backward(dx.data + n * C, sums, dy.data + n * C, a, w, n);
    });
}

void Ops::branch_layernorm_backward(OperandOut dx, const Grad<1>& dbranch_bias, const NormGradients& dw, In<2> dy,
                                    const NormActivations& a, const NormWeights& w, const Dropout& dropout) {
    const int64_t C = dx.shape[1];
    add_over_rows({dbranch_bias, dw.gain, dw.bias}, dx.shape, [&](float* sums, int64_t n) {
        if (dbranch_bias.data) add_dropped_row(sums, dx.data + n * C, C, dropout, n);
        normalize_row_backward(dx.data + n * C, sums + C, dy.data + n * C, a, w, n);
    });
}

}  // namespace llmc
