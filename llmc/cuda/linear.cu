// cuBLASLt is column-major, so it sees each of our row-major matrices as its transpose.
// With x (N, I), w (O, I) and y (N, O):
//   y  = x w^T    a = w transposed, b = x               m = O, n = N, k = I
//   dx = dy w     a = w,            b = dy              m = I, n = N, k = O
//   dw = dy^T x   a = x,            b = dy transposed   m = I, n = O, k = N
// In FP8 only the first form exists, so the other two read transposed copies.
#include "llmc/cuda/fused_products.h"
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

Factor as_a(const uint8_t* data, const Quantized& q) { return {data, true, q.type, q.scale}; }
Factor as_b(const uint8_t* data, const Quantized& q) { return {data, false, q.type, q.scale}; }

Gemm forward_product(Ops::State& s, Out<2> y, OperandIn x, const LinearWeights& w) {
    Gemm gemm{y.shape[1], y.shape[0], x.shape[1], {w.weight.data, true}, {x.data}, y.data};
    gemm.bias = w.bias.data;
    if (gemm.bias) gemm.epilogue = CUBLASLT_EPILOGUE_BIAS;
    if (!x.amax) return gemm;
    const Quantized weight = s.fp8.weight(w.weight, false), input = s.fp8.input(x, false);
    gemm.a = as_a(weight.plain, weight);
    gemm.b = as_b(input.plain, input);
    gemm.fast_accumulation = true;
    return gemm;
}

struct BackwardProducts {
    Gemm dw, dx;
};

BackwardProducts backward_products(Ops::State& s, Out<2> dx, OperandIn dy, OperandIn x, OperandIn w,
                                   bool frozen = false) {
    const int64_t N = x.shape[0], I = x.shape[1], O = dy.shape[1];
    BackwardProducts products{{I, O, N, {x.data}, {dy.data, true}, nullptr}, {I, N, O, {w.data}, {dy.data}, dx.data}};
    if (!x.amax) return products;
    const Quantized gradient = s.fp8.gradient(dy), weight = s.fp8.weight(w, true);
    products.dx.a = as_a(weight.transposed, weight);
    products.dx.b = as_b(gradient.plain, gradient);
    if (frozen) return products;
    const Quantized input = s.fp8.input(x, true);
    products.dw.a = as_a(input.transposed, input);
    products.dw.b = as_b(gradient.transposed, gradient);
    return products;
}

// Our own products take BF16 operands only.
int tilings_for(const Ops::State& s, const Gemm& product) {
    return product.a.scale ? 0 : fused_tilings(properties(s.device), product.n);
}

// The library rounds to nearest, which would drop every small term of a BF16 sum. So all terms but the first go
// through the scratch, or through our own product's epilogue, and are added with stochastic rounding.
void add_weight_gradient(Ops::State& s, const Grad<2>& dw, In<2> dy, In<2> x, Gemm product, BlasStream on) {
    const auto write = [&](void* to, float beta) {
        product.c = product.d = to, product.d_type = dw.dtype, product.beta = beta;
        s.blas().run(product, on);
    };
    if (dw.dtype == DType::FP32 || dw.begins) return write(dw.data, dw.begins ? 0 : 1);
    const Array term{s.scratch<std::byte>(), dw.dtype, product.m * product.n};
    const auto run = [&](int index) {
        if constexpr (kHasFusedProducts) {
            if (index > 0) return fused_weight_gradient({on.stream, s.multiprocessors, index - 1}, dw, dy, x);
        }
        write(term.data, 0);
        add_to_gradient(on.stream, GradSink(dw), term);
    };
    const auto begin_sum = [&](int /*index*/) { write(dw.data, 0); };
    s.tuner.run(fmt::format("BF16 sum {}x{}x{}", product.k, product.m, product.n),
                {1 + tilings_for(s, product), run, {Array{dw.data, dw.dtype, term.count}}, begin_sum});
}

// A rehearsal meets a sum's first term or a later one, and a run needs a kernel for each.
void tune_weight_gradient(Ops::State& s, Grad<2> dw, In<2> dy, In<2> x, const Gemm& product) {
    if (!s.tuner.first_meets(fmt::format("{}x{}x{}", product.k, product.m, product.n))) return;
    for (const bool begins : {false, true}) {
        dw.begins = begins;
        add_weight_gradient(s, dw, dy, x, product, s.main_blas_stream());
    }
}

// The work queued on `waiting` from now on starts after all that `other` holds now.
void wait_for(cudaStream_t waiting, cudaStream_t other, const Event& event) {
    check(cudaEventRecord(event.get(), other), "record an event");
    check(cudaStreamWaitEvent(waiting, event.get(), 0), "order two streams");
}

// An epilogue saves a pass over memory and slows the product, so either way may win. FP8 needs the separate kernel.
// `candidates` are that kernel, the library's epilogue, which -ge `level` asks for, and then the tilings of our own.
void run_with_gelu(Ops::State& s, const Gemm& fused, int level, const Candidates& candidates) {
    const int asked = s.config.gelu_fusion;
    if (fused.a.scale || (asked >= 0 && asked < level) || !s.blas().has_kernel(fused)) return candidates.run(0);
    if (asked >= level) return candidates.run(1);
    s.tuner.run(fmt::format("GELU fusion {} {}x{}", level, fused.n, fused.m), candidates);
}

}  // namespace

void Ops::linear(Out<2> y, OperandIn x, const LinearWeights& w) {
    state_->blas().run(forward_product(*state_, y, x, w));
}

void Ops::linear_gelu(OperandOut y, Out<2> pre, OperandIn x, const LinearWeights& w) {
    State& s = *state_;
    const Gemm plain = forward_product(s, pre, x, w);
    Gemm fused = plain;
    fused.c = fused.d = y.data;
    fused.epilogue = fused.bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    fused.aux = pre.data;
    const auto run = [&](int index) {
        if constexpr (kHasFusedProducts) {
            if (index >= 2) return fused_linear_gelu({s.stream, s.multiprocessors, index - 2}, y, pre, x, w);
        }
        s.blas().run(index == 1 ? fused : plain);
        if (index == 0) gelu_forward(s, y, pre, false);
    };
    run_with_gelu(s, fused, 1, {2 + tilings_for(s, plain), run, {as_array(y), as_array(pre)}});
}

// The two products are independent. On two streams, each can use the multiprocessors that the other's last blocks
// leave idle. The streams join before this op ends, so no other op needs to know.
void Ops::linear_backward(Out<2> dx, const Grad<2>& dw, OperandIn dy, OperandIn x, OperandIn w) {
    State& s = *state_;
    const BackwardProducts products = backward_products(s, dx, dy, x, w, !dw.data);
    if (!dw.data) return s.blas().run(products.dx);
    tune_weight_gradient(s, dw, dy, x, products.dw);
    // The output layer may ask for each on its own.
    if (!dx.data) return add_weight_gradient(s, dw, dy, x, products.dw, s.main_blas_stream());
    const auto run = [&](int two_streams) {
        if (two_streams) wait_for(s.second_stream.get(), s.stream, s.stream_event);
        add_weight_gradient(s, dw, dy, x, products.dw, two_streams ? s.second_blas_stream() : s.main_blas_stream());
        s.blas().run(products.dx);
        if (two_streams) wait_for(s.stream, s.second_stream.get(), s.stream_event);
    };
    if (s.blas().faults().concurrent_products) return run(0);
    const Array sum{dw.data, dw.dtype, w.size()};
    const auto zero_sum = [&](int /*index*/) { s.device.zero(sum.data, sum.bytes()); };
    s.tuner.run(fmt::format("two streams {}x{}x{}", x.shape[0], x.shape[1], dy.shape[1]),
                {2, run, {as_array(dx), sum}, zero_sum, 0});
}

// Here dpre may be x, so dw comes first, on the same stream.
void Ops::gelu_linear_backward(OperandOut dpre, const Grad<1>& dpre_bias, const Grad<2>& dw, OperandIn dy, OperandIn x,
                               In<2> pre, OperandIn w) {
    State& s = *state_;
    const BackwardProducts products = backward_products(s, dpre, dy, x, w);
    tune_weight_gradient(s, dw, dy, x, products.dw);
    add_weight_gradient(s, dw, dy, x, products.dw, s.main_blas_stream());
    Gemm fused = products.dx;
    fused.epilogue = CUBLASLT_EPILOGUE_DGELU;
    fused.aux = const_cast<floatX*>(pre.data);
    const auto run = [&](int index) {
        if (index >= 2) {
            float* sums = s.scratch<float>();
            if constexpr (kHasFusedProducts)
                add_partial_rows(s, {dpre_bias}, sums,
                                 fused_gelu_backward({s.stream, s.multiprocessors, index - 2}, dpre, sums, dy, w, pre));
            return;
        }
        s.blas().run(index == 1 ? fused : products.dx);
        index == 1 ? add_bias_gradient(dpre_bias, dpre) : gelu_backward(dpre, dpre_bias, pre);
    };
    const int64_t sum_rows = ceil_div(fused.n, kFewestTileRows);
    const int tilings = s.partial_rows(sum_rows, fused.m) == sum_rows ? tilings_for(s, fused) : 0;
    run_with_gelu(s, fused, 2, {2 + tilings, run, {as_array(dpre)}});
}

}  // namespace llmc
