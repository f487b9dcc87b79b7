// Our attention on tensor cores, against FP64. It serves the GPU's BF16 build, from 64 tokens on.
#include "dev/test/ops/attention_harness.h"

namespace llmc {
namespace {

struct FlashAttentionTest : AttentionOpTest {
    void SetUp() override {
        if (!kBf16 || Device::is_host()) GTEST_SKIP() << "this build has no tensor cores";
    }

    // The worst error of one head of one token, over the size of that head or of a typical one.
    static double worst_head(const Values& got, const Values& want, int64_t D) {
        double typical = 0, worst = 0;
        for (const double value : want) typical += value * value * double(D) / double(want.size());
        for (size_t first = 0; first < want.size(); first += D) {
            double errors = 0, squares = 0;
            for (size_t i = first; i < first + D; i++) {
                errors += (got[i] - want[i]) * (got[i] - want[i]);
                squares += want[i] * want[i];
            }
            if (std::isnan(errors)) return NAN;
            worst = std::max(worst, std::sqrt(errors / std::max(squares, typical)));
        }
        return worst;
    }

    void check(const AttentionShape& s, const std::vector<int32_t>& lengths = {}, double sigma = 1) {
        SCOPED_TRACE(fmt::format("B {}, T {}, H {}, D {}, K {}", s.B, s.T, s.H, s.D, s.K));
        OpsConfig config{s};
        config.allow_cudnn = false;
        configure(config);
        const Case c = random_case(s, lengths, sigma);

        // A pass is trusted only if it has agreed with the plain kernel, and has repeated bit for bit.
        const KernelChoices trusted = ops->tune([&] {
            ops->attention(c.a);
            ops->attention_backward(c.dqkv, c.dy, c.a, {});
        });
        EXPECT_EQ(trusted.size(), 2U);
        for (const auto& [pass, choice] : trusted) EXPECT_TRUE(pass.find("flash") == 0 && choice == 1) << pass;

        // y has two roundings, its own and the probabilities'. The gradient also reads y, in terms that partly cancel.
        EXPECT_TRUE(close(get(c.a.lse), c.want.lse, 2e-6, 1e-5 * sigma * sigma));
        EXPECT_LT(worst_head(get(c.a.y), c.want.y, s.D), 2 * kRounding);
        EXPECT_LT(worst_head(get(c.dqkv), c.want.dqkv, s.D), 4 * kRounding * sigma);
    }
};

TEST_F(FlashAttentionTest, EveryHeadSizeWithSharedKeysAndDocuments) {
    for (const int64_t D : {64, 80, 96, 128}) {
        check({1, 135, 1, D});
        check({2, 41, 2, D, 1}, {9, 25});
    }
}

TEST_F(FlashAttentionTest, LengthsAroundTheTileSizes) {
    for (const int64_t T : {3, 17, 32, 63, 64, 65, 128}) check({ceil_div(64, T), T, 1, 64});
    check({4, 129, 1, 64});  // more heads than run together in the emulator
}

TEST_F(FlashAttentionTest, QueryHeadsShareKeyHeads) { check({1, 70, 6, 64, 2}); }

// Documents that end on a tile's edge, just before it and just after it, and one that crosses several tiles.
TEST_F(FlashAttentionTest, PackedDocumentsSeeOnlyThemselves) {
    check({1, 400, 1, 64}, {64, 63, 2, 1, 1, 200, 32});
    check({2, 40, 1, 64}, {1, 2, 3});
}

TEST_F(FlashAttentionTest, ScoresThatWouldOverflowExp) { check({1, 70, 1, 64}, {50}, 8); }

// Races need many blocks at once.
TEST_F(FlashAttentionTest, OnAFullCard) {
    if (!on_a_real_gpu()) GTEST_SKIP() << "needs a real GPU";
    for (const int64_t D : {64, 80, 96, 128}) {
        check({23, 260, 6, D, 3}, {100, 7, 150, 31});
        check({1, 1030, 2, D, 1});
    }
}

}  // namespace
}  // namespace llmc
