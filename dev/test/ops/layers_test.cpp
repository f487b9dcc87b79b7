// The layers with parameters, against the FP64 reference. Gradients start from random values,
// which shows that they are added to, or from NaN where their sum begins. A sum of n terms of order one gets 1e-6 n of
// absolute error.
#include "dev/test/ops/harness.h"

namespace llmc {
namespace {

using namespace reference;

struct Product {
    int64_t N, I, O;
};
constexpr Product kProducts[] = {{1, 8, 8}, {111, 72, 200}, {7, 200, 1008}, {803, 24, 40}};

// cuBLASLt's epilogues may use the hardware's tanh, which errs by up to 2^-11. GELU is x (1 + tanh u) / 2, so its
// error is up to |x| / 2 times that. Its slope is (1 + tanh u) / 2 + x u' (1 - tanh^2 u) / 2, so 1 / 2 + |x u'| times.
constexpr double kTanhError = 0x1p-11;
double gelu_error(double x) { return kTanhError * std::abs(x) / 2; }
double gelu_slope_error(double x) {
    return kTanhError * (0.5 + std::abs(x) * std::sqrt(2 / M_PI) * (1 + 3 * 0.044715 * x * x));
}

// Moves each value towards `want` by up to allowance(its index). NaN stays.
template <class Allowance>
Values forgiven(Values got, const Values& want, Allowance allowance) {
    for (size_t i = 0; i < got.size(); i++) got[i] += std::clamp(want[i] - got[i], -allowance(i), allowance(i));
    return got;
}

struct LinearTest : OpTest {
    void check_backward(const Product& p, bool through_gelu, bool begins, bool fused = false) {
        SCOPED_TRACE(fmt::format("N {}, I {}, O {}", p.N, p.I, p.O));
        const auto x = random({p.N, p.I}), w = random({p.O, p.I}), dy = random({p.N, p.O}), pre = random({p.N, p.I}, 2);
        const auto dw = random_grad({p.O, p.I}, begins);
        const Values want_dw = after_adding(dw, linear(transpose(get(dy), p.O), transpose(get(x), p.I), {}, p.N));
        const Values want_dx = linear(get(dy), transpose(get(w), p.I), {}, p.O);
        if (through_gelu) {
            const auto dbias = random_grad({p.I}, begins);
            const Values dbias_before = after_adding(dbias, Values(p.I));
            // In place, as the model calls it. Unfused, the product is rounded before the GELU's slope applies.
            ops->gelu_linear_backward(x, dbias, dw, dy, x, pre, w);
            const Values inputs = get(pre), want = gelu_backward(want_dx, inputs);
            const auto of_tanh = [&](size_t i) {
                return fused ? std::abs(want_dx[i]) * gelu_slope_error(inputs[i]) : 0;
            };
            EXPECT_TRUE(close(forgiven(get(x), want, of_tanh), want, 2 * kRounding, 1e-6 * double(p.O + 8)));
            EXPECT_TRUE(close(get(dbias), add(dbias_before, column_sums(get(x), p.I)), 2e-6,
                              1e-6 * double(p.N) * std::sqrt(p.O)));
        } else {
            const auto dx = nans({p.N, p.I});
            ops->linear_backward(dx, dw, dy, x, w);
            EXPECT_TRUE(close(get(dx), want_dx, kRounding, 1e-6 * double(p.O)));
        }
        EXPECT_TRUE(close(get(dw), want_dw, 2e-6, 1e-6 * double(p.N)));
    }
};

TEST_F(LinearTest, ForwardWithAndWithoutBias) {
    for (const auto& [N, I, O] : kProducts) {
        const auto x = random({N, I}), w = random({O, I}), y = nans({N, O});
        const auto bias = random({O});
        ops->linear(y, x, {w, bias});
        EXPECT_TRUE(close(get(y), linear(get(x), get(w), get(bias), I), kRounding, 1e-6 * double(I))) << N;
        ops->linear(y.slice(N - 1, 1), x.slice(N - 1, 1), {w, {}});
        EXPECT_TRUE(
            close(get(y.slice(N - 1, 1)), linear(get(x.slice(N - 1, 1)), get(w), {}, I), kRounding, 1e-6 * double(I)));
    }
}

TEST_F(LinearTest, Backward) {
    for (const Product& product : kProducts) {
        check_backward(product, false, false);
        check_backward(product, true, true);
    }
}

TEST_F(LinearTest, GeluAtEveryFusionLevel) {
    for (const int fusion : {0, 1, 2}) {
        OpsConfig config;
        config.gelu_fusion = fusion;
        configure(config);
        const auto [N, I, O] = kProducts[1];
        const auto x = random({N, I}), w = random({O, I}, 0.2), pre = nans({N, O}), y = nans({N, O});
        const auto bias = random({O});
        ops->linear_gelu(y, pre, x, {w, bias});
        const Values want = linear(get(x), get(w), get(bias), I);
        EXPECT_TRUE(close(get(pre), want, kRounding, 1e-5));
        // Unfused, the input is rounded too; on the negative side that is an absolute error.
        const bool has_epilogues = !Device::is_host();
        const auto of_tanh = [&](size_t i) { return has_epilogues && fusion > 0 ? gelu_error(want[i]) : 0; };
        EXPECT_TRUE(close(forgiven(get(y), gelu(want), of_tanh), gelu(want), 2.5 * kRounding, kRounding / 4 + 1e-5))
            << fusion;
        check_backward(kProducts[1], true, false, has_epilogues && fusion == 2);
    }
}

// TF32 rounds each factor to 11 bits, which gives a product a relative error of about 3e-4. FP32's is under 1e-6.
TEST_F(LinearTest, Tf32ChangesTheProductsOnlyWhenAllowed) {
    if (kBf16 || Device::is_host()) GTEST_SKIP() << "TF32 is for the GPU's FP32 build";
    const int64_t N = on_a_real_gpu() ? 512 : 32;
    const auto x = random({N, N}), w = random({N, N}), y = nans({N, N});
    const Values want = linear(get(x), get(w), {}, N);
    for (const bool allowed : {false, true}) {
        OpsConfig config;
        config.allow_tf32 = allowed;
        configure(config);
        ops->linear(y, x, {w, {}});
        const bool has_tf32 = ops->describe().find("TF32") != std::string::npos;  // not before Ampere
        EXPECT_LT(relative_error(get(y), want), allowed && has_tf32 ? 1e-3 : 1e-6);
        EXPECT_GT(relative_error(get(y), want), has_tf32 ? 1e-4 : 0);
    }
}

TEST_F(LinearTest, TwoStreamsGiveTheBitsOfOne) {
    const auto [N, I, O] = kProducts[1];
    const auto x = random({N, I}), w = random({O, I}), dy = random({N, O});
    OpsConfig config;
    config.grad_dtype = kPrecision;  // in BF16, a second kernel follows the product onto its stream
    config.largest_matrix = O * I;
    configure(config);
    const Values before = normals(O * I);
    const auto gradients = [&, N = N, I = I, O = O](int choice) {
        ops->use({{fmt::format("two streams {}x{}x{}", N, I, O), choice}});
        const auto dx = nans({N, I}), dw = rounded(before, {O, I});
        for (int micro = 0; micro < 2; micro++) ops->linear_backward(dx, as_grad(dw, micro), dy, x, w);
        return std::pair(get(dw), get(dx));
    };
    const auto one = gradients(0), two = gradients(1);
    EXPECT_TRUE(close(two.first, one.first, 0, 0));
    EXPECT_TRUE(close(two.second, one.second, 0, 0));
}

TEST_F(LinearTest, LeanGradientBeginsWithOneRounding) {
    if (!kBf16) GTEST_SKIP() << "FP32 builds have no lean state";
    const auto [N, I, O] = kProducts[1];
    OpsConfig config;
    config.grad_dtype = DType::BF16;
    config.largest_matrix = O * I;
    configure(config);
    const auto x = random({N, I}), dy = random({N, O});
    Grad<2> dw = as_grad(nans({O, I}));
    dw.begins = true;
    ops->linear_backward(nans({N, I}), dw, dy, x, random({O, I}));
    const double rounding = Device::is_host() ? 2 * kRounding : kRounding;  // the CPU's is stochastic
    EXPECT_TRUE(close(get(dw), linear(transpose(get(dy), O), transpose(get(x), I), {}, N), rounding, 1e-6 * double(N)));
}

TEST_F(OpTest, GeluHoldsFarFromZero) {
    Values inputs = normals(4000, 4);
    inputs.insert(inputs.end(), {0, 12, -12, 100, -100, 1e6, -1e6, 1e-20});
    const auto x = rounded(inputs, {3, 1336}), y = nans({3, 1336});
    ops->gelu(y, x);
    EXPECT_TRUE(close(get(y), gelu(get(x)), kRounding, 1e-6));
}

// Widths on both sides of every change in how a row is spread over threads.
constexpr std::pair<int64_t, int64_t> kNormShapes[] = {{1, 8}, {111, 72}, {9, 768}, {3, 4104}, {7, 8200}, {1, 16384}};

TEST_F(OpTest, LayernormWithAndWithoutResidual) {
    for (const auto& [N, C] : kNormShapes) {
        SCOPED_TRACE(C);
        const auto gain = random({C}), bias = random({C});
        const auto check = [&](const NormActivations& a) {
            const Normalized want = layernorm(get(a.x), get(gain), get(bias));
            EXPECT_TRUE(close(get(a.y), want.y, kRounding, 2e-5));
            EXPECT_TRUE(close(get(a.stats), want.stats, 1e-5, 1e-6));
        };
        const NormActivations plain{random({N, C}, 2, 3), nans({N, C}), nans<float>({N, 2})};
        ops->layernorm(plain, {gain, bias});
        check(plain);

        const NormActivations summed{nans({N, C}), nans({N, C}), nans<float>({N, 2})};
        const auto branch = random({N, C});
        ops->add_layernorm(summed, plain.x, branch, {gain, bias});
        EXPECT_TRUE(close(get(summed.x), add(get(plain.x), get(branch)), kRounding, 0));
        check(summed);
    }
}

TEST_F(OpTest, LayernormBackward) {
    for (const auto& [N, C] : kNormShapes) {
        SCOPED_TRACE(C);
        const auto gain = random({C}), bias = random({C});
        const auto dgain = random_grad({C}, N == 9), dbias = random_grad({C}, N == 9),
                   dbranch = random_grad({C}, N == 9);
        const auto dy = random({N, C}), dx = random({N, C});
        const NormActivations a{random({N, C}, 2, 3), nans({N, C}), nans<float>({N, 2})};
        const NormBackward want = layernorm_backward(get(dy), get(a.x), get(gain));
        const Values want_dx = add(get(dx), want.dx), want_dgain = after_adding(dgain, want.dgain);
        const Values want_dbias = after_adding(dbias, column_sums(get(dy), C));
        const Values want_dbranch = after_adding(dbranch, column_sums(get(dx), C));
        ops->layernorm(a, {gain, bias});
        ops->branch_layernorm_backward(dx, dbranch, {dgain, dbias}, dy, a, {gain, bias});
        EXPECT_TRUE(close(get(dx), want_dx, kRounding, 2e-5));
        EXPECT_TRUE(close(get(dgain), want_dgain, 1e-5, 1e-6 * double(N + 8)));
        EXPECT_TRUE(close(get(dbias), want_dbias, 2e-6, 1e-6 * double(N)));
        EXPECT_TRUE(close(get(dbranch), want_dbranch, 2e-6, 1e-6 * double(N)));

        const auto fresh = nans({N, C});
        const NormGradients begun{random_grad({C}, true), random_grad({C}, true)};
        ops->layernorm_backward(fresh, begun, dy, a, {gain, bias});
        EXPECT_TRUE(close(get(fresh), want.dx, kRounding, 2e-5));
        EXPECT_TRUE(close(get(begun.gain), want.dgain, 1e-5, 1e-6 * double(N + 8)));
    }
}

TEST_F(OpTest, EmbeddingForwardAndBackward) {
    // With V = 2, one token fills many rows.
    for (const auto& [B, T, C, V] : {std::array<int64_t, 4>{1, 1, 8, 5}, {3, 37, 72, 1003}, {5, 41, 40, 2}}) {
        SCOPED_TRACE(V);
        std::vector<int32_t> tokens = random_tokens(B * T, V);
        tokens.back() = int32_t(V - 1);
        const auto wte = random({V, C}), wpe = random({T + 3, C}), x = nans({B * T, C}), dx = random({B * T, C});
        const auto dwte = random<float>({V, C}), dwpe = random<float>({T + 3, C});
        const Values token_rows = get(wte), position_rows = get(wpe), gradients = get(dx);
        Values want_x, want_dwte = get(dwte), want_dwpe = get(dwpe);
        for (int64_t i = 0; i < B * T * C; i++) {
            const int64_t token = tokens[i / C] * C + i % C, position = i % (T * C);
            want_x.push_back(token_rows[token] + position_rows[position]);
            want_dwte[token] += gradients[i];
            want_dwpe[position] += gradients[i];
        }
        ops->embed(x, put(tokens, {B, T}), wte, wpe);
        ops->embed_backward(as_grad(dwte), as_grad(dwpe), dx, {tokens.data(), {B, T}});
        EXPECT_TRUE(close(get(x), want_x, kRounding, 0));
        EXPECT_TRUE(close(get(dwte), want_dwte, 2e-6, 1e-6 * double(B * T)));
        EXPECT_TRUE(close(get(dwpe), want_dwpe, 2e-6, 1e-6 * double(B)));
    }
}

TEST_F(OpTest, EmbeddingReadsPastTwoToThe32) {
    // Only the table's last row exists; the view starts where its first would be.
    constexpr int64_t C = 8192, V = 1 << 20;
    const auto last_row = random({1, C}), wpe = random({1, C}), x = nans({1, C});
    ops->embed(x, put<int32_t>({V - 1}, {1, 1}), In<2>{last_row.data - (V - 1) * C, {V, C}}, wpe);
    EXPECT_TRUE(close(get(x), add(get(last_row), get(wpe)), kRounding, 0));
}

// Each contribution is a quarter of the gradient's last place, so rounding to nearest would drop them all.
TEST_F(OpTest, LeanGradientsKeepSmallContributions) {
    if (!kBf16) GTEST_SKIP() << "FP32 builds have no lean state";
    constexpr int64_t C = 64, kMicroBatches = 128;
    OpsConfig config;
    config.grad_dtype = DType::BF16;
    config.largest_matrix = C * C;
    configure(config);
    const auto ones = [&](int64_t rows) { return rounded(Values(rows * C, 1), {rows, C}); };
    const auto dw = ones(C), dwte = ones(1), dwpe = ones(1), x = ones(1), w = ones(C), dx = nans({1, C});
    const auto dy = rounded(Values(C, 0x1p-9), {1, C});
    const auto dbias = rounded(Values(C, 1), {C});
    const int32_t token = 0;
    for (int micro = 0; micro < kMicroBatches; micro++) {
        ops->linear_backward(dx, as_grad(dw, micro), dy, x, w);
        ops->add_gradient(as_grad(dbias, micro), array(dy));
        ops->embed_backward(as_grad(dwte, micro), as_grad(dwpe, micro), dy, {&token, {1, 1}});
    }
    for (const Values& sums : {get(dw), get(dbias), get(dwte), get(dwpe)}) {
        // An element's standard deviation is 2^-7 sqrt(128 * 3 / 16) = 0.038. Allow four of the mean's.
        const auto count = double(sums.size());
        EXPECT_NEAR(column_sums(sums, 1)[0] / count, 1.25, 4 * 0.038 / std::sqrt(count));
    }
}

}  // namespace
}  // namespace llmc
