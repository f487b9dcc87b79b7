// Hopper's products with our own epilogues, at each tiling, against the FP64 reference. Other GPUs have no such
// candidates, and must pass the same tests with their plain kernels.
#include "dev/test/ops/harness.h"

namespace llmc {
namespace {

using namespace reference;

struct FusedProductTest : OpTest {
    static constexpr int kTilings = 2;

    // Calls check(M, N, K) for results of M x N. No tile divides them. The first laps the ring of stages, and the
    // second has more than one band of tiles. On a real card, each block takes several tiles.
    template <class Check>
    void for_each_shape(Check check) {
        if (!kBf16 || Device::is_host()) GTEST_SKIP() << "they are for the GPU's BF16 build";
        OpsConfig config;
        config.gelu_fusion = -1;
        config.grad_dtype = DType::BF16;
        config.largest_matrix = 6160 * 1096;
        configure(config);
        check(208, 200, 328);
        on_a_real_gpu() ? check(6160, 1096, 200) : check(2320, 8, 8);
    }
};

// The product is rounded before the bias is added, so its own size counts in the error too.
TEST_F(FusedProductTest, Gelu) {
    for_each_shape([&](int64_t M, int64_t N, int64_t K) {
        const auto x = random({M, K}), w = random({N, K}, 1 / std::sqrt(K));
        const auto bias = random({N});
        const Values product = linear(get(x), get(w), {}, K), want = linear(get(x), get(w), get(bias), K);
        for (int tiling = 0; tiling < kTilings; tiling++) {
            const auto pre = nans({M, N}), y = nans({M, N}), again = nans({M, N});
            ops->use({{fmt::format("GELU fusion 1 {}x{}", M, N), 2 + tiling}});
            ops->linear_gelu(y, pre, x, {w, bias});
            ops->gelu(again, pre);
            EXPECT_TRUE(close(get(pre), want, kRounding, kRounding * largest_magnitude(product))) << tiling;
            EXPECT_LT(relative_error(get(pre), want), kRounding) << tiling;
            EXPECT_TRUE(close(get(y), get(again), 0, 0)) << "a recomputed GELU must have the same bits; " << tiling;
        }
    });
}

TEST_F(FusedProductTest, GeluBackward) {
    for_each_shape([&](int64_t M, int64_t N, int64_t K) {
        const auto dy = random({M, K}), w = random({K, N}, 1 / std::sqrt(K)), x = random({M, N}),
                   pre = random({M, N}, 2);
        const Values want = gelu_backward(linear(get(dy), transpose(get(w), N), {}, K), get(pre));
        for (int tiling = 0; tiling < kTilings; tiling++) {
            const auto dpre = nans({M, N});
            const auto dbias = random_grad({N}, true);
            ops->use({{fmt::format("GELU fusion 2 {}x{}", M, N), 2 + tiling}});
            ops->gelu_linear_backward(dpre, dbias, random_grad({K, N}, true), dy, x, pre, w);
            EXPECT_TRUE(close(get(dpre), want, 2 * kRounding, 1e-5)) << tiling;
            EXPECT_TRUE(close(get(dbias), column_sums(get(dpre), N), 2e-6, 1e-6 * double(M))) << tiling;
        }
    });
}

// Small whole numbers make every product exact, so the same noise must give the plain kernels' bits.
TEST_F(FusedProductTest, WeightGradient) {
    for_each_shape([&](int64_t M, int64_t N, int64_t K) {
        const auto whole = [&](int64_t rows, int64_t columns) {
            Values values = normals(rows * columns);
            for (double& value : values) value = std::round(value);
            return rounded(values, {rows, columns});
        };
        const auto dy = whole(K, M), x = whole(K, N), w = random({M, N}), dx = nans({K, N});
        const Values before = get(random({M, N}, 100));
        const auto sum_by = [&](int index) {
            Grad<2> dw = as_grad(rounded(before, {M, N}), 5);
            dw.first_index = int64_t{3} << 31;
            ops->use({{fmt::format("BF16 sum {}x{}x{}", K, N, M), index}});
            ops->linear_backward(dx, dw, dy, x, w);
            return get(dw);
        };
        const Values plain = sum_by(0), term = linear(transpose(get(dy), M), transpose(get(x), N), {}, K);
        EXPECT_TRUE(close(plain, add(before, term), 2 * kRounding, 0));
        for (int tiling = 0; tiling < kTilings; tiling++) EXPECT_TRUE(close(sum_by(1 + tiling), plain, 0, 0)) << tiling;
    });
}

// Row 1 has no target. Row 2's target has a probability that underflows, and row 3's is all but certain.
TEST_F(FusedProductTest, OutputLayer) {
    if (!kBf16 || Device::is_host()) GTEST_SKIP() << "it is for the GPU's BF16 build";
    const int64_t N = on_a_real_gpu() ? 1040 : 144, V = on_a_real_gpu() ? 5003 : 301, width = round_up(V, 64), C = 72;
    std::vector<int32_t> targets = random_tokens(N, V);
    Values inputs = normals(N * C), weights = normals(width * C, 0.2);
    targets[1] = -1;
    for (int64_t c = 0; c < C; c++) {
        inputs[2 * C + c] = -40 * weights[targets[2] * C + c];
        inputs[3 * C + c] = 6 * weights[targets[3] * C + c];
    }
    const auto x = rounded(inputs, {N, C}), w = rounded(weights, {width, C});
    const Values logits = get(rounded(linear(get(x), get(w), {}, C), {N, width}));
    const auto [want_losses, dlogits] = cross_entropy(logits, targets, V, 0.5);
    ASSERT_GT(want_losses[2], 100);
    for (int index = 0; index <= kTilings; index++) {
        const OutputLayer o{nans<float>({N}),
                            nans({N, C}),
                            random_grad({width, C}, true),
                            nans({N, width}),
                            x,
                            w,
                            put(targets, {N}),
                            V,
                            0.5};
        ops->use({{fmt::format("output layer {}x{}x{}", N, C, width), index}});
        ops->output_layer(o);
        // A logit that lies between two BF16 values may go either way.
        EXPECT_TRUE(close(get(o.losses), want_losses, 2 * kRounding, 1e-6)) << index;
        EXPECT_LT(relative_error(get(o.losses), want_losses), kRounding / 8) << index;
        EXPECT_LT(relative_error(get(o.dx), linear(dlogits, transpose(get(w), C), {}, width)), kRounding) << index;
        EXPECT_LT(relative_error(get(o.dw), linear(transpose(dlogits, width), transpose(get(x), C), {}, N)), kRounding)
            << index;
    }
}

}  // namespace
}  // namespace llmc
