#include "dev/test/ops/harness.h"

namespace llmc {
namespace {

struct LossTest : OpTest {
    void check(const Values& values, const std::vector<int32_t>& targets, int64_t V) {
        SCOPED_TRACE(V);
        const auto N = int64_t(targets.size()), width = int64_t(values.size()) / N;
        const auto logits = rounded(values, {N, width});
        const auto losses = nans<float>({N}), again = nans<float>({N});
        const auto on_device = put(targets, {N});
        const reference::Losses want = reference::cross_entropy(get(logits), targets, V, 0.25);
        ops->cross_entropy(losses, logits, on_device, V);
        ops->cross_entropy_with_gradient(again, logits, on_device, V, 0.25F);
        EXPECT_TRUE(close(get(losses), want.losses, 2e-6, 1e-5));
        EXPECT_TRUE(close(get(again), want.losses, 2e-6, 1e-5));
        EXPECT_TRUE(close(get(logits), want.dlogits, kRounding + 2e-5, 1e-7));
    }
};

TEST_F(LossTest, AnyVocabularyAndPadding) {
    for (const auto& [V, width] :
         {std::pair<int64_t, int64_t>{2, 8}, {8, 8}, {257, 384}, {1003, 1008}, {50257, 50304}}) {
        const std::vector<int32_t> targets{0, int32_t(V - 1), -1, int32_t(V / 2)};
        Values logits = normals(4 * width, 3);
        for (size_t i = 0; i < logits.size(); i++) {
            if (int64_t(i) % width >= V) logits[i] = NAN;  // the padding must not count
        }
        check(logits, targets, V);
    }
}

TEST_F(LossTest, IsFiniteWhenTheTargetsProbabilityUnderflows) {
    check({200, -200, 0, 0, 0, 0, 0, 0, -200, -201, -199, -200, -200, -200, -200, -200}, {1, 2}, 8);
}

TEST_F(LossTest, WeightsScaleEachRowsGradientAndNotItsLoss) {
    constexpr int64_t V = 257, kWidth = 264;
    const std::vector<int32_t> targets{3, 256, -1, 0};
    const std::vector<float> weights{0.5, -3, 7, 0};
    const auto logits = random({4, kWidth});
    const auto losses = nans<float>({4});
    reference::Losses want = reference::cross_entropy(get(logits), targets, V, 0.25);
    for (size_t i = 0; i < want.dlogits.size(); i++) want.dlogits[i] *= weights[i / kWidth];
    ops->cross_entropy_with_gradient(losses, logits, put(targets, {4}), V, 0.25F, weights.data());
    EXPECT_TRUE(close(get(losses), want.losses, 2e-6, 1e-5));
    EXPECT_TRUE(close(get(logits), want.dlogits, kRounding + 2e-5, 1e-7));
}

TEST_F(LossTest, CandidatesAgreeAndLeaveFiniteGradients) {
    const auto logits = random({3, 1008});
    const auto losses = nans<float>({3});
    testing::internal::CaptureStderr();
    ops->tune([&] { ops->cross_entropy_with_gradient(losses, logits, put<int32_t>({5, -1, 1002}, {3}), 1003, 1); });
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    EXPECT_TRUE(std::isfinite(reference::column_sums(get(logits), 1)[0]));
}

TEST_F(LossTest, DoesNotHideNan) {
    const auto losses = nans<float>({1});
    ops->cross_entropy(losses, rounded({1, 2, NAN, 4, 5, 6, 7, 8}, {1, 8}), put<int32_t>({0}, {1}), 8);
    EXPECT_TRUE(std::isnan(get(losses)[0]));
}

TEST_F(OpTest, SumsAddToTheirTotal) {
    for (const int64_t count : {8, 1000, 300008}) {
        const auto floats = random<float>({count}, 1, 0.5);
        const auto stored = random({count});
        double want = 7;
        for (const double value : get(floats)) want += value + value * value;
        for (const double value : get(stored)) want += value * value;
        const auto total = put<double>({7}, {1});
        ops->add_sum(total, floats);
        ops->add_sum_of_squares(total, array(floats));
        ops->add_sum_of_squares(total, array(stored));
        double got = NAN;
        device.download(&got, total.data, sizeof got);
        EXPECT_NEAR(got, want, 1e-6 * want);
    }
}

}  // namespace
}  // namespace llmc
