// FP8 products, against FP64 products of operands that an independent reference has quantised.
#include "dev/test/ops/harness.h"

namespace llmc {
namespace {

using namespace reference;

constexpr int kE4M3 = 3, kE5M2 = 2;

// More than one 128 x 128 tile each way, and ragged ones.
constexpr int64_t N = 144, I = 48, O = 144;

// FP8 tensor cores keep about 14 bits of a sum.
constexpr double kSumError = 0x1p-11;

struct Fp8Test : OpTest {
    void SetUp() override {
        if (!has_fp8()) GTEST_SKIP() << "needs FP8 products";
        use_fp8(false);
    }

    void use_fp8(bool keep_weights) {
        OpsConfig config{{1, N, 1, I}};
        config.allow_cudnn = false;
        config.fp8_weights.assign(8, {4 * I, I});
        config.keep_fp8_weights = keep_weights;
        configure(config);
    }

    // With a stale amax, which an op that writes it must replace.
    OperandOut result(int64_t rows, int64_t columns) { return {nans({rows, columns}), put<float>({1e30F}, {1}).data}; }

    OperandOut operand(const Values& values, int64_t columns) {
        const Out<2> matrix = rounded(values, {int64_t(values.size()) / columns, columns});
        const Values stored = get(matrix);
        const bool has_nan = std::any_of(stored.begin(), stored.end(), [](double value) { return std::isnan(value); });
        return {matrix, put<float>({has_nan ? NAN : float(largest_magnitude(stored))}, {1}).data};
    }

    OperandOut weight(Out<2> values) { return {values, nullptr, weights++}; }
    int64_t weights = 1;

    double peak_of(OperandIn values) { return download_floats(device, values.amax, 1)[0]; }

    void check_products(const Values& x_values, const Values& dy_values, Out<2> w) {
        const OperandOut x = operand(x_values, I), dy = operand(dy_values, O);
        const auto y = nans({N, O}), dx = nans({N, I});
        const auto bias = rounded(Values(O, 0.25), {O});
        const auto dw = random_grad({O, I}, true);
        ops->linear(y, x, {w, bias});
        ops->linear_backward(dx, dw, dy, x, w);
        const Values x8 = through_fp8(get(x), kE4M3), w8 = through_fp8(get(w), kE4M3),
                     dy8 = through_fp8(get(dy), kE5M2);
        const auto check = [](const Values& got, const Values& want) {
            return close(got, want, kRounding, kSumError * largest_magnitude(want));
        };
        EXPECT_TRUE(check(get(y), linear(x8, w8, get(bias), I)));
        EXPECT_TRUE(check(get(dx), linear(dy8, transpose(w8, I), {}, O)));
        EXPECT_TRUE(check(get(dw), linear(transpose(dy8, O), transpose(x8, I), {}, N)));
    }
};

TEST_F(Fp8Test, AllThreeProductsAtAnyScale) {
    for (const double scale : {1.0, 1e-12, 1e6}) {
        ops->adamw({}, {}, {});
        check_products(normals(N * I, scale), normals(N * O, 1e-3 * scale), random({O, I}, 0.02));
    }
}

TEST_F(Fp8Test, ZerosGiveZeros) { check_products(Values(N * I), Values(N * O), rounded(Values(O * I), {O, I})); }

TEST_F(Fp8Test, AnOutlierIsKeptAndTheRestGoSubnormal) {
    Values x = normals(N * I), dy = normals(N * O);
    x.back() = -3e4;
    dy[7] = 1e9;
    check_products(x, dy, random({O, I}));
}

TEST_F(Fp8Test, NonFiniteValuesAreNotHidden) {
    for (const double bad : {double(INFINITY), -double(INFINITY), double(NAN)}) {
        Values values = normals(N * I);
        values[5] = bad;
        // Through a kernel that records the amax, and as a weight, whose amax has a kernel of its own.
        const OperandOut x = result(N, I);
        ops->gelu(x, rounded(values, {N, I}));
        const auto y = nans({N, O}), z = nans({N, O});
        ops->linear(y, x, {weight(random({O, I})), {}});
        ops->linear(z, operand(normals(N * I), I), {weight(rounded(values, {O, I})), {}});
        EXPECT_FALSE(std::isfinite(peak_of(x)));
        EXPECT_FALSE(std::isfinite(get(y)[0]));
        EXPECT_FALSE(std::isfinite(get(z)[0]));
    }
}

TEST_F(Fp8Test, KeptWeightsLastUntilTheUpdate) {
    use_fp8(true);
    const auto w = random({O, I});
    check_products(normals(N * I), normals(N * O), w);
    ops->gelu(w, random({O, I}, 5));
    ops->adamw({}, {}, {});
    check_products(normals(N * I), normals(N * O), w);
}

// A producer guesses its scale from its last call. Here it is wrong at first, then right, then too small and too large.
TEST_F(Fp8Test, CopiesFromProducersAreThoseOfTheStoredValues) {
    const auto pre = nans({N, O});
    const OperandOut w = weight(random({I, O})), up = weight(random({O, I}));
    const OperandOut hidden = result(N, O);
    const auto dbias = random_grad({O}, true);
    const auto product = [&](OperandIn x) {
        const auto y = nans({N, I});
        ops->linear(y, x, {w, {}});
        return get(y);
    };
    const auto gradients = [&](OperandIn dy, OperandIn x) {
        const auto dx = nans({N, I});
        const auto dw = random_grad({O, I}, true);
        ops->linear_backward(dx, dw, dy, x, up);
        Values both = get(dx);
        for (const double value : get(dw)) both.push_back(value);
        return both;
    };
    const Values inputs = normals(N * I);
    for (const double scale : {1.0, 1.01, 300.0, 1e-3}) {
        SCOPED_TRACE(scale);
        Values scaled = inputs;
        for (double& value : scaled) value *= scale;
        const OperandOut x = operand(scaled, I);
        ops->linear_gelu(hidden, pre, x, {up, {}});
        const Values direct = product(hidden);
        EXPECT_TRUE(close(direct, product(operand(get(hidden), O)), 0, 0));

        ops->gelu(hidden, pre);
        const OperandOut stored = operand(get(hidden), O);
        const auto dw = random_grad({I, O}, true), stored_dw = random_grad({I, O}, true);
        ops->gelu_linear_backward(hidden, dbias, dw, x, hidden, pre, w);
        const Values direct_gradients = gradients(hidden, x);
        EXPECT_TRUE(close(direct_gradients, gradients(operand(get(hidden), O), x), 0, 0));
        EXPECT_TRUE(close(get(dbias), column_sums(get(hidden), O), 2e-6, 1e-6 * N * largest_magnitude(get(hidden))));
        ops->linear_backward(nans({N, O}), stored_dw, x, stored, w);
        EXPECT_TRUE(close(get(dw), get(stored_dw), 0, 0));
    }
}

TEST_F(Fp8Test, ACopyDiesWhenItsMatrixIsWrittenAgain) {
    const NormActivations a{random({N, I}), result(N, I), nans<float>({N, 2})};
    const auto w = random({O, I}), y = nans({N, O}), want = nans({N, O});
    ops->attention({random({N, 3 * I}), a.y, nans<float>({9, 1, 16})});
    ops->layernorm(a, {random({I}), random({I})});
    ops->linear(y, a.y, {w, {}});
    ops->linear(want, operand(get(a.y), I), {w, {}});
    EXPECT_TRUE(close(get(y), get(want), 0, 0));
}

TEST_F(Fp8Test, EveryProducerRecordsItsPeak) {
    const auto check = [&](OperandOut values) { EXPECT_EQ(peak_of(values), largest_magnitude(get(values))); };
    const NormWeights norm{random({I}), random({I})};
    const NormGradients dnorm{random_grad({I}, true), random_grad({I}, true)};
    const NormActivations a{random({N, I}), result(N, I), nans<float>({N, 2})};
    ops->layernorm(a, norm);
    check(a.y);
    ops->add_layernorm(a, random({N, I}), random({N, I}), norm);
    check(a.y);
    const OperandOut dx = result(N, I), hidden = result(N, O), dqkv = result(N, 3 * I);
    ops->layernorm_backward(dx, dnorm, random({N, I}), a, norm);
    check(dx);
    ops->branch_layernorm_backward(dx, random_grad({I}, true), dnorm, random({N, I}), a, norm);
    check(dx);

    const auto pre = nans({N, O});
    ops->linear_gelu(hidden, pre, a.y, {weight(random({O, I})), random({O})});
    check(hidden);
    ops->gelu_linear_backward(hidden, random_grad({O}, true), random_grad({I, O}, true), dx, hidden, pre,
                              weight(random({I, O})));
    check(hidden);

    const AttentionActivations attention{random({N, 3 * I}), result(N, I), nans<float>({9, 1, 16})};
    ops->attention(attention);
    check(attention.y);
    ops->attention_backward(dqkv, dx, attention, {});
    ops->add_bias_gradient({}, dqkv);
    check(dqkv);
    ops->swiglu(hidden, random({N, 2 * O}));
    check(hidden);
}

}  // namespace
}  // namespace llmc
