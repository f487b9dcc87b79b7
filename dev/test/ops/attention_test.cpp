#include "dev/test/ops/harness.h"
#include "llmc/model/documents.h"

namespace llmc {
namespace {

struct AttentionTest : OpTest {
    KernelChoices checked;  // a pass is 1 here only if cuDNN ran it, and agreed with our kernel

    bool ran_on_cudnn(const char* pass, const AttentionShape& s) {
        return checked[fmt::format("cuDNN {} {}x{}x{}x{}", pass, s.B, s.T, s.H, s.D)] == 1;
    }
    bool describes(const char* words) { return ops->describe().find(words) != std::string::npos; }

    // Each sequence is cut into documents of these lengths, in turn, if there are any.
    void check(const AttentionShape& s, bool allow_cudnn, double sigma = 1, const std::vector<int32_t>& lengths = {}) {
        SCOPED_TRACE(fmt::format("B {}, T {}, H {}, D {}", s.B, s.T, s.H, s.D));
        OpsConfig config;
        config.attention = s;
        config.allow_cudnn = allow_cudnn;
        const auto spare = nans({allow_cudnn && s.B == 2 ? 9 << 10 : 1, 1 << 10});  // cuDNN works in a large one
        config.spare_bytes = spare.bytes();
        configure(config);
        const int64_t N = s.B * s.T, C = s.H * s.D;
        Batch batch(s.B, s.T);
        for (int64_t n = 1, document = 0; n < N && !lengths.empty(); n++) {
            const bool begins = n % s.T == 0 || batch.positions[n - 1] + 1 == lengths[document % lengths.size()];
            batch.positions[n] = begins ? 0 : batch.positions[n - 1] + 1;
            document += int64_t(begins);
        }
        const auto table = put(std::vector<int32_t>(document_table_size(N)), {document_table_size(N)});
        const AttentionActivations a{random({N, 3 * C}, sigma), nans({N, C}), nans<float>({s.B, s.H, s.T}),
                                     upload_documents(device, table, batch)};
        const auto dy = random({N, C}), dqkv = nans({N, 3 * C});
        const reference::Attended want = reference::attention(get(a.qkv), get(dy), s.T, s.H, s.D,
                                                              a.documents ? batch.positions : std::vector<int32_t>());
        const auto dbias = random_grad({3 * C}, true);
        const auto both_passes = [&] {
            ops->attention(a);
            ops->attention_backward(dqkv, dbias, dy, a, spare);
        };
        checked = ops->tune(both_passes);
        if (!Ops::tunes()) both_passes();
        EXPECT_TRUE(
            close(get(dbias), reference::column_sums(get(dqkv), 3 * C), 2e-6, 1e-6 * double(N) * sigma * sigma));

        // Scores have an FP32 error that grows with sigma^2. In BF16, the backward pass reads the rounded y,
        // and cuDNN also rounds the probabilities: each is an error of one rounding of the largest terms.
        const double fp32 = 1e-5 * sigma * sigma, bf16 = kBf16 ? 2 * kRounding : 0;
        EXPECT_TRUE(close(get(a.lse), want.lse, 2e-6, fp32 + (allow_cudnn ? bf16 / 8 : 0)));
        EXPECT_TRUE(close(get(a.y), want.y, kRounding, (fp32 + (allow_cudnn ? bf16 : 0)) * sigma));
        EXPECT_TRUE(close(get(dqkv), want.dqkv, kRounding, (fp32 + 2 * bf16) * sigma * sigma));
    }
};

TEST_F(AttentionTest, EveryHeadSize) {
    for (int64_t D = 8; D <= 128; D += 8) check({1, 37, 2, D}, false);
}

TEST_F(AttentionTest, LengthsAroundTheTileSizes) {
    for (const int64_t T : {1, 2, 16, 31, 32, 33, 64, 65, 130}) check({2, T, 3, 24}, false);
    check({1, 81, 1, 128}, false);
}

TEST_F(AttentionTest, ScoresThatWouldOverflowExp) { check({1, 70, 1, 16}, false, 8); }

TEST_F(AttentionTest, PackedDocumentsSeeOnlyThemselves) {
    check({2, 37, 3, 24}, false, 1, {1, 5, 1, 1, 20});
    check({2, 200, 1, 16}, false, 1, {32, 31, 1, 65, 100, 7});
    check({1, 81, 1, 128}, false, 1, {17, 40});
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

TEST_F(AttentionTest, OneTokenOverACache) {
    for (const auto& [T, H, D] : {std::array<int64_t, 3>{1, 1, 8}, {16, 3, 24}, {17, 2, 64}, {150, 2, 128}}) {
        const int64_t C = H * D;
        const Values rows = get(random({T, 3 * C}));
        Values earlier(rows.begin(), rows.end() - 3 * C);
        earlier.resize((T + 2) * 3 * C, NAN);  // the token's own row and those after it hold nothing yet
        AttentionActivations a{rounded({rows.end() - 3 * C, rows.end()}, {1, 3 * C}), nans({1, C}),
                               nans<float>({1, H, 1})};
        a.cache = rounded(earlier, {T + 2, 3 * C});
        a.position = put<int32_t>({int32_t(T - 1)}, {1}).data;
        ops->attention(a);
        const Values all = reference::attention(rows, {}, T, H, D).y;
        EXPECT_TRUE(close(get(a.y), {all.end() - C, all.end()}, kRounding, 1e-5)) << T;
        EXPECT_TRUE(close(get(a.cache.slice(0, T)), rows, 0, 0)) << T;
    }
}

}  // namespace
}  // namespace llmc
