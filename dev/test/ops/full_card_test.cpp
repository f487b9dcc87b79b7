// Small shapes run a few blocks, one after another, and so hide races. On a real GPU these tests fill every
// multiprocessor several times over; elsewhere they run small. Each op must be right, and repeat bit for bit.
#include "dev/test/ops/harness.h"

namespace llmc {
namespace {

using namespace reference;

struct FullCardTest : OpTest {
    const bool full = on_a_real_gpu();
    const int64_t B = full ? 32 : 2, T = full ? 256 : 112, H = full ? 4 : 1, D = full ? 64 : 16, N = B * T, C = H * D;

    // Returns the results of the first run.
    template <class Run>
    std::vector<Values> repeated(Run run) {
        std::vector<Values> first = run();
        for (int i = 0; i < (full ? 4 : 1); i++) {
            const std::vector<Values> again = run();
            for (size_t r = 0; r < first.size(); r++) EXPECT_TRUE(close(again[r], first[r], 0, 0)) << "result " << r;
        }
        return first;
    }
};

TEST_F(FullCardTest, Layernorm) {
    const auto residual = random({N, C}), branch = random({N, C}), dy = random({N, C});
    const NormWeights w{random({C}), random({C})};
    const Values dx_before = get(random({N, C}));
    const auto got = repeated([&]() -> std::vector<Values> {
        const NormActivations a{nans({N, C}), nans({N, C}), nans<float>({N, 2})};
        const auto dx = rounded(dx_before, {N, C});
        const auto dgain = random_grad({C}, true), dbias = random_grad({C}, true), dbranch = random_grad({C}, true);
        ops->add_layernorm(a, residual, branch, w);
        ops->branch_layernorm_backward(dx, dbranch, {dgain, dbias}, dy, a, w);
        return {get(a.x), get(a.y), get(dx), get(dgain), get(dbias), get(dbranch)};
    });
    const NormBackward want = layernorm_backward(get(dy), got[0], get(w.gain));
    EXPECT_TRUE(close(got[0], add(get(residual), get(branch)), kRounding, 0));
    EXPECT_TRUE(close(got[1], layernorm(got[0], get(w.gain), get(w.bias)).y, kRounding, 2e-5));
    EXPECT_TRUE(close(got[2], add(dx_before, want.dx), kRounding, 2e-5));
    EXPECT_TRUE(close(got[3], want.dgain, 1e-5, 1e-6 * double(N)));
    EXPECT_TRUE(close(got[4], column_sums(get(dy), C), 2e-6, 1e-6 * double(N)));
    EXPECT_TRUE(close(got[5], column_sums(dx_before, C), 2e-6, 1e-6 * double(N)));
}

// With the kernels that the tuner chooses, as in training, and in FP8 too where there is any.
TEST_F(FullCardTest, ProductsAndGelu) {
    const auto input = random({N, C}), doutput = random({N, C});
    const auto up = random({C, C}, 1 / std::sqrt(C)), down = random({C, C}, 1 / std::sqrt(C));
    for (const bool fp8 : {false, true}) {
        if (fp8 && !has_fp8()) continue;
        OpsConfig config{{B, T, H, D}};
        config.allow_cudnn = false;
        config.gelu_fusion = -1;
        if (fp8) config.fp8_weights.assign(2, {C, C});
        configure(config);
        const auto operand = [&](Out<2> values) {
            return OperandOut{values, fp8 ? put<float>({float(largest_magnitude(get(values)))}, {1}).data : nullptr};
        };
        const OperandOut x = operand(input), dy = operand(doutput), hidden = operand(random({N, C}));
        const auto pre = nans({N, C}), y = nans({N, C}), dx = nans({N, C});
        const auto dup = random_grad({C, C}, true), ddown = random_grad({C, C}, true);
        const auto dbias = random_grad({C}, true);
        const auto step = [&] {
            ops->linear_gelu(hidden, pre, x, {up, {}});
            ops->linear(y, hidden, {down, {}});
            ops->gelu_linear_backward(hidden, dbias, ddown, dy, hidden, pre, down);
            ops->linear_backward(dx, dup, hidden, x, up);
        };
        if (full) ops->tune(step);
        const auto got = repeated([&]() -> std::vector<Values> {
            step();
            return {get(y), get(dx), get(dup), get(ddown), get(dbias)};
        });
        const Values want_pre = linear(get(x), get(up), {}, C), want_hidden = gelu(want_pre);
        const Values dpre = gelu_backward(linear(get(dy), transpose(get(down), C), {}, C), want_pre);
        const std::vector<Values> want{
            linear(want_hidden, get(down), {}, C), linear(dpre, transpose(get(up), C), {}, C),
            linear(transpose(dpre, C), transpose(get(x), C), {}, N),
            linear(transpose(get(dy), C), transpose(want_hidden, C), {}, N), column_sums(dpre, C)};
        // A result passes up to four roundings, and perhaps the hardware's tanh. In FP8 it passes two of E5M2, which
        // err by 5% each, and four of E4M3, by 3%.
        for (size_t r = 0; r < want.size(); r++) {
            EXPECT_LT(relative_error(got[r], want[r]), fp8 ? 0.15 : 2 * kRounding + (full ? 0x1p-10 : 0)) << r;
        }
    }
}

TEST_F(FullCardTest, Attention) {
    const auto qkv = random({N, 3 * C}), dy = random({N, C});
    const Attended want = attention(get(qkv), get(dy), T, H, D);
    for (const bool allow_cudnn : {false, true}) {
        OpsConfig config{{B, T, H, D}};
        config.allow_cudnn = allow_cudnn;
        configure(config);
        const auto got = repeated([&]() -> std::vector<Values> {
            const AttentionActivations a{qkv, nans({N, C}), nans<float>({B, H, T})};
            const auto dqkv = nans({N, 3 * C});
            const auto dbias = random_grad({3 * C}, true);
            ops->attention(a);
            ops->attention_backward(dqkv, dy, a, {});
            ops->add_bias_gradient(dbias, dqkv);
            return {get(a.y), get(dqkv), get(dbias)};
        });
        EXPECT_LT(relative_error(got[0], want.y), 2 * kRounding);
        EXPECT_LT(relative_error(got[1], want.dqkv), 2 * kRounding);
        EXPECT_TRUE(close(got[2], column_sums(got[1], 3 * C), 2e-6, 1e-6 * double(N)));
        if (!full) continue;
        EXPECT_EQ(ops->describe().find("own") == std::string::npos, kBf16 && allow_cudnn) << ops->describe();
    }
}

TEST_F(FullCardTest, LossAndSums) {
    const int64_t V = 2 * C + 3, width = 2 * C + 16;
    const Values values = get(random({N, width}, 3));
    const std::vector<int32_t> targets = random_tokens(N, V);
    const Losses want = cross_entropy(values, targets, V, 0.25);
    for (const int choice : {0, 1}) {
        ops->use({{fmt::format("loss {}x{}", N, width), choice}});
        const auto got = repeated([&]() -> std::vector<Values> {
            const auto logits = rounded(values, {N, width});
            const auto losses = nans<float>({N});
            const auto totals = put<double>({0, 0}, {2});
            ops->cross_entropy_with_gradient(losses, logits, put(targets, {N}), V, 0.25F);
            ops->add_sum(totals.slice(0, 1), losses);
            ops->add_sum_of_squares(totals.slice(1, 1), array(logits));
            Values sums(2);
            device.download(sums.data(), totals.data, totals.bytes());
            return {get(losses), get(logits), sums};
        });
        EXPECT_TRUE(close(got[0], want.losses, 2e-6, 1e-5));
        EXPECT_TRUE(close(got[1], want.dlogits, kRounding + 2e-5, 1e-7));
        const Values squares = linear(got[1], got[1], {}, N * width);
        EXPECT_TRUE(close(got[2], {column_sums(got[0], 1)[0], squares[0]}, 1e-5, 0));
    }
}

// Few distinct tokens, so that many rows add to each.
TEST_F(FullCardTest, EmbeddingGradients) {
    const int64_t V = full ? 1000 : 7;
    const std::vector<int32_t> tokens = random_tokens(N, V);
    const auto dx = random({N, C});
    const auto got = repeated([&]() -> std::vector<Values> {
        const auto dwte = rounded<float>(Values(V * C), {V, C});
        const auto dwpe = random_grad({T, C}, true);
        ops->embed_backward(as_grad(dwte), dwpe, dx, {tokens.data(), {B, T}});
        return {get(dwte), get(dwpe)};
    });
    const Values rows = get(dx);
    Values want(V * C);
    for (int64_t i = 0; i < N * C; i++) want[tokens[i / C] * C + i % C] += rows[i];
    EXPECT_TRUE(close(got[0], want, 2e-6, 1e-6 * double(N)));
    EXPECT_TRUE(close(got[1], column_sums(rows, T * C), 2e-6, 1e-6 * double(B)));
}

}  // namespace
}  // namespace llmc
