#include "dev/test/ops/attention_harness.h"

namespace llmc {
namespace {

struct AttentionTest : AttentionOpTest {
    KernelChoices checked;  // a pass is 1 here only if cuDNN ran it, and agreed with our kernel

    bool ran_on_cudnn(const char* pass, const AttentionShape& s) {
        return checked[fmt::format("cuDNN {} {}x{}x{}x{}", pass, s.B, s.T, s.H, s.D)] == 1;
    }
    bool describes(const char* words) { return ops->describe().find(words) != std::string::npos; }

    void check(const AttentionShape& s, bool allow_cudnn, double sigma = 1, const std::vector<int32_t>& lengths = {}) {
        SCOPED_TRACE(fmt::format("B {}, T {}, H {}, D {}", s.B, s.T, s.H, s.D));
        OpsConfig config;
        config.attention = s;
        config.allow_cudnn = allow_cudnn;
        const auto spare = nans({allow_cudnn && s.B == 2 ? 9 << 10 : 1, 1 << 10});  // cuDNN works in a large one
        config.spare_bytes = spare.bytes();
        configure(config);
        const Case c = random_case(s, lengths, sigma);
        const auto both_passes = [&] {
            ops->attention(c.a);
            ops->attention_backward(c.dqkv, c.dy, c.a, spare);
        };
        checked = ops->tune(both_passes);
        if (!Ops::tunes()) both_passes();

        // Scores have an FP32 error that grows with sigma^2. In BF16, the backward pass reads the rounded y,
        // and cuDNN also rounds the probabilities: each is an error of one rounding of the largest terms.
        const double fp32 = 1e-5 * sigma * sigma, bf16 = kBf16 ? 2 * kRounding : 0;
        EXPECT_TRUE(close(get(c.a.lse), c.want.lse, 2e-6, fp32 + (allow_cudnn ? bf16 / 8 : 0)));
        EXPECT_TRUE(close(get(c.a.y), c.want.y, kRounding, (fp32 + (allow_cudnn ? bf16 : 0)) * sigma));
        EXPECT_TRUE(close(get(c.dqkv), c.want.dqkv, kRounding, (fp32 + 2 * bf16) * sigma * sigma));
    }
};

TEST_F(AttentionTest, EveryHeadSize) {
    for (int64_t D = 8; D <= 128; D += 8) check({1, 37, 2, D}, false);
}

TEST_F(AttentionTest, LengthsAroundTheTileSizes) {
    for (const int64_t T : {1, 2, 16, 31, 32, 33, 64, 65, 130}) check({2, T, 3, 24}, false);
    check({1, 63, 1, 128}, false);
    check({1, 81, 1, 120}, false);
}

TEST_F(AttentionTest, ScoresThatWouldOverflowExp) { check({1, 70, 1, 16}, false, 8); }

TEST_F(AttentionTest, QueryHeadsShareKeyHeads) {
    check({2, 70, 6, 24, 2}, false);
    check({1, 33, 3, 128, 1}, false, 1, {20, 5});
}

TEST_F(AttentionTest, LibraryKernelTakesSharedKeyHeads) {
    const AttentionShape shape{2, 64, 4, 64, 2};
    check(shape, true);
    EXPECT_EQ(ran_on_cudnn("backward", shape), describes("cuDNN") && !describes("own"));
    check(shape, true, 1, {30, 9});
}

TEST_F(AttentionTest, PackedDocumentsSeeOnlyThemselves) {
    check({2, 37, 3, 24}, false, 1, {1, 5, 1, 1, 20});
    check({2, 200, 1, 16}, false, 1, {32, 31, 1, 65, 100, 7});
    check({1, 81, 1, 120}, false, 1, {17, 40});
    check({1, 70, 1, 16}, false, 8, {33});
}

// The first case has more documents than one execution takes, and the second a longer one than the least bound.
TEST_F(AttentionTest, LibraryKernelTakesPackedDocumentsOrGivesWay) {
    testing::internal::CaptureStderr();
    check({2, 64, 2, 64}, true, 1, {3, 1, 17, 9});
    const bool first =
        ran_on_cudnn("packed forward", {8, 64, 2, 64}) && ran_on_cudnn("packed backward", {8, 64, 2, 64});
    check({2, 300, 1, 32}, true, 1, {130, 20});
    const bool second =
        ran_on_cudnn("packed forward", {16, 256, 1, 32}) && ran_on_cudnn("packed backward", {16, 256, 1, 32});
    const std::string notices = testing::internal::GetCapturedStderr();
    EXPECT_EQ(first && second, describes("cuDNN") && notices.find("our own") == std::string::npos) << notices;
}

// On a real GPU there is no excuse: a BF16 build that falls back fails this test.
TEST_F(AttentionTest, LibraryKernelOrItsFallback) {
    for (const AttentionShape& shape :
         {AttentionShape{2, 37, 4, 64}, {4, 64, 2, 64}, {2, 128, 2, 32}, {2, 130, 2, 96}}) {
        check(shape, true);
        EXPECT_EQ(ran_on_cudnn("forward", shape), describes("cuDNN"));
        EXPECT_EQ(ran_on_cudnn("backward", shape), describes("cuDNN") && !describes("own"));
        EXPECT_FALSE(kBf16 && on_a_real_gpu() && describes("own")) << ops->describe();
    }
}

TEST_F(AttentionTest, LibraryKernelServesShapesThatWereNotPlanned) {
    OpsConfig config{{2, 128, 2, 32}};
    config.trains = false;
    configure(config);
    for (const AttentionShape& s : {AttentionShape{5, 48, 2, 32}, {1, 78, 2, 32}, {5, 48, 2, 32}}) {
        const AttentionActivations a{random({s.B * s.T, 192}), nans({s.B * s.T, 64}), nans<float>({s.B, s.H, s.T})};
        checked = ops->tune([&] { ops->attention(a); });
        ops->attention(a);
        EXPECT_TRUE(
            close(get(a.y), reference::attention(get(a.qkv), {}, s.T, s.H, s.D).y, kRounding, 1e-5 + 2 * kRounding));
        EXPECT_EQ(ran_on_cudnn("forward", s), describes("cuDNN"));
        EXPECT_FALSE(kBf16 && on_a_real_gpu() && describes("own")) << ops->describe();
    }
}

// The frontend would start cuDNN's workspace 4 B H T bytes in, which here is no multiple of 16.
TEST_F(AttentionTest, MisalignedBackwardPassIsOurOwn) {
    const AttentionShape shape{3, 37, 3, 64};
    testing::internal::CaptureStderr();
    check(shape, true);
    const std::string notices = testing::internal::GetCapturedStderr();
    EXPECT_FALSE(ran_on_cudnn("backward", shape));
    EXPECT_EQ(notices.find("misaligned") != std::string::npos, ran_on_cudnn("forward", shape)) << notices;
}

// Two prompts of unequal length fill the cache, and then one call takes the last token of both.
TEST_F(AttentionTest, OneTokenOfEachSequenceOverACache) {
    for (const auto& [T, H, K, D] :
         {std::array<int64_t, 4>{3, 1, 1, 8}, {16, 3, 3, 24}, {17, 4, 2, 64}, {150, 2, 1, 128}}) {
        const int64_t C = H * D, width = C + 2 * K * D;
        const Out<3> cache = nans({2, T + 2, 2 * K * D});
        const std::vector<int32_t> positions{int32_t(T - 1), 1};
        Values tokens, want, keys_and_values;
        for (const int64_t b : {0, 1}) {
            const int64_t past = positions[b];
            const Out<2> rows = random({past + 1, width});
            ops->attention({rows.slice(0, past), nans({past, C}), nans<float>({1, H, past}), {}, cache.slice(b, 1)});
            const Values qkv = get(rows), y = reference::attention(qkv, {}, past + 1, H, D, {}, K).y;
            tokens.insert(tokens.end(), qkv.end() - width, qkv.end());
            want.insert(want.end(), y.end() - C, y.end());
            for (int64_t i = 0; b == 0 && i < T * width; i++) {
                if (i % width >= C) keys_and_values.push_back(qkv[i]);
            }
        }
        const AttentionActivations a{rounded(tokens, {2, width}), nans({2, C}), nans<float>({2, H, 1}), {}, cache,
                                     put(positions, {2}).data};
        ops->attention(a);
        EXPECT_TRUE(close(get(a.y), want, kRounding, 1e-5)) << T;
        EXPECT_TRUE(close(get(Out<2>{cache.data, {T, 2 * K * D}}), keys_and_values, 0, 0)) << T;
    }
}

}  // namespace
}  // namespace llmc
