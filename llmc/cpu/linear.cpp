// Linear layers. The thread that computes a tile also applies what follows (bias, GELU), while the tile is in its
// cache.
#include "llmc/cpu/gemm.h"

namespace llmc {
namespace {

// y = w x for one token. Reading the weights is all its cost, and a library would copy them first. A core reads several
// places at once faster than one, so the rows are cut into parts that advance together.
LLMC_VECTORIZED void multiply_one_row(float* y, const float* x, const floatX* w, int64_t outputs, int64_t I) {
    constexpr int kParts = 4, kLanes = 16;
    constexpr int64_t kAhead = 512 / sizeof(floatX);
    const int64_t rows = outputs / kParts;
    for (int64_t o = 0; o < rows; o++, w += I) {
        float sums[kParts][kLanes] = {};
        const auto add = [&](int64_t first, int lanes) {
#pragma GCC unroll 4
            for (int part = 0; part < kParts; part++) {
                const floatX* from = w + part * rows * I + first;
                __builtin_prefetch(from + kAhead);
#pragma omp simd
                for (int lane = 0; lane < lanes; lane++) sums[part][lane] += x[first + lane] * load(from[lane]);
            }
        };
        for (int64_t first = 0; first + kLanes <= I; first += kLanes) add(first, kLanes);
        if (I % kLanes != 0) add(I - kLanes / 2, kLanes / 2);
#pragma GCC unroll 4
        for (int part = 0; part < kParts; part++)
            y[part * rows + o] = sum_of(kLanes, [&](int64_t lane) { return sums[part][lane]; });
    }
}

constexpr int64_t kFewRows = 32;

// y^T = w x^T for a few tokens. A product packs only its second factor, so this way round it copies no weights.
void multiply_few_rows(In<2> x, const floatX* w, int64_t O, const FinishRow& finish) {
    constexpr int64_t kTaskOutputs = 96;
    const int64_t N = x.shape[0], I = x.shape[1];
    thread_local Scratch scratch;
    floatX* x_t = scratch.get<floatX>(I * N);
    for (int64_t i = 0; i < I; i++) {
        for (int64_t n = 0; n < N; n++) x_t[i * N + n] = x.data[n * I + i];
    }
    parallel_ranges(O, kTaskOutputs, [&](int64_t begin, int64_t end) {
        float y_t[kTaskOutputs * kFewRows], sums[kTaskOutputs];
        gemm(y_t, N, {{w + begin * I, I}, {x_t, N}, end - begin, N, I});
        for (int64_t n = 0; n < N; n++) {
            for (int64_t o = 0; o < end - begin; o++) sums[o] = y_t[o * N + n];
            finish(sums, n * O + begin, begin, end - begin);
        }
    });
}

// `activated` is null, or takes GELU(y).
void forward(Out<2> y, In<2> x, const LinearWeights& w, floatX* activated = nullptr, bool exact_gelu = false) {
    const int64_t N = x.shape[0], I = x.shape[1], O = y.shape[1];
    const auto finish = [&](float* sums, int64_t offset, int64_t column, int64_t count) {
        if (w.bias.data) add_row(sums, w.bias.data + column, count);
        store_row(y.data + offset, sums, count);
        if (activated) gelu_row(activated + offset, y.data + offset, count, exact_gelu);
    };
    if (N > kFewRows)
        return parallel_gemm(array_of(y.data, N * O), {{x.data, I}, {w.weight.data, I, true}, N, O, I}, finish);
    if (N > 1) return multiply_few_rows(x, w.weight.data, O, finish);

    thread_local Scratch scratch;
    const float* row = as_floats(array_of(x.data, I), scratch.get(I));
    const int64_t task_outputs = std::min(kChunk, round_up(ceil_div(4 * kTaskElements, I), 16));
    parallel_ranges(O, task_outputs, [&](int64_t begin, int64_t end) {
        float sums[kChunk];
        multiply_one_row(sums, row, w.weight.data + begin * I, end - begin, I);
        finish(sums, begin, begin, end - begin);
    });
}

void backward(Out<2> dx, const Grad<2>& dw, In<2> dy, In<2> x, In<2> w, const FinishRow& store_dx) {
    const int64_t N = x.shape[0], I = x.shape[1], O = dy.shape[1];
    // The library adds to an FP32 gradient itself. A BF16 one needs stochastic rounding.
    const bool lean = dw.dtype == DType::BF16;
    const auto store_dw = [&](float* sums, int64_t offset, int64_t /*column*/, int64_t count) {
        if (lean) add_to_gradient(dw, offset, sums, count);
    };
    if (dw.data)
        parallel_gemm({dw.data, dw.dtype, O * I}, {{dy.data, O, true}, {x.data, I}, O, I, N, !lean && !dw.begins},
                      store_dw);
    parallel_gemm(array_of(dx.data, N * I), {{dy.data, O}, {w.data, I}, N, I, O}, store_dx);
}

}  // namespace

void Ops::linear(Out<2> y, OperandIn x, const LinearWeights& w) { forward(y, x, w); }

void Ops::linear_gelu(OperandOut y, Out<2> pre, OperandIn x, const LinearWeights& w) {
    forward(pre, x, w, y.data, state_->exact_gelu);
}

void Ops::linear_backward(Out<2> dx, const Grad<2>& dw, OperandIn dy, OperandIn x, OperandIn w) {
    backward(dx, dw, dy, x, w, [&](float* sums, int64_t offset, int64_t /*column*/, int64_t count) {
        store_row(dx.data + offset, sums, count);
    });
}

void Ops::gelu_linear_backward(OperandOut dpre, const Grad<1>& dpre_bias, const Grad<2>& dw, OperandIn dy, OperandIn x,
                               In<2> pre, OperandIn w) {
    backward(dpre, dw, dy, x, w, [&](float* sums, int64_t offset, int64_t /*column*/, int64_t count) {
        gelu_backward_row(dpre.data + offset, sums, pre.data + offset, count, state_->exact_gelu);
    });
    add_bias_gradient(dpre_bias, dpre);
}

}  // namespace llmc
