// The exact GELU, against erfc in FP64. The tanh form is up to 5e-4 away, which FP32's tolerance tells apart.
#include "dev/test/ops/harness.h"

namespace llmc {
namespace {

double normal_cdf(double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }
double normal_pdf(double x) { return std::exp(-x * x / 2) / std::sqrt(2 * M_PI); }

class ExactGeluTest : public OpTest {
protected:
    // The products multiply by the identity, so that only the activation is measured.
    void check(bool fp8) {
        constexpr int64_t N = 48, C = 32;
        OpsConfig config{{1, N, 1, C}};
        config.allow_cudnn = false;
        config.exact_gelu = true;
        config.gelu_fusion = 2;  // which must not bring cuBLASLt's tanh form back
        if (fp8) config.fp8_weights.assign(1, {C, C});
        configure(config);
        const auto operand = [&](const Values& values) {
            return OperandOut{rounded(values, {N, C}), fp8 ? put<float>({1}, {1}).data : nullptr};
        };

        Values inputs{0, 1e-20, 12, -12, 100, -100, 1e6, -1e6}, identity(C * C);
        while (inputs.size() < N * C) inputs.push_back(14 * double(inputs.size()) / (N * C) - 7);
        for (int64_t c = 0; c < C; c++) identity[c * C + c] = 1;
        const auto pre = rounded(inputs, {N, C}), w = rounded(identity, {C, C});
        Values want, slopes;
        for (const double x : get(pre)) {
            want.push_back(x * normal_cdf(x));
            slopes.push_back(normal_cdf(x) + x * normal_pdf(x));
        }

        const OperandOut y = operand(Values(N * C, NAN));
        if (!fp8) {
            ops->linear_gelu(y, nans({N, C}), pre, {w, {}});
            EXPECT_TRUE(close(get(y), want, kRounding, 1e-6));
        }
        ops->gelu(y, pre);
        EXPECT_TRUE(close(get(y), want, kRounding, 1e-6));
        const OperandOut dy = operand(Values(N * C, 1));
        ops->gelu_linear_backward(y, random_grad({C}, true), random_grad({C, C}, true), dy, y, pre, w);
        EXPECT_TRUE(close(get(y), slopes, kRounding, 1e-6));
    }
};

TEST_F(ExactGeluTest, MatchesErfInBothPasses) { check(false); }

TEST_F(ExactGeluTest, MatchesErfInsideTheFp8Kernels) {
    if (!has_fp8()) GTEST_SKIP() << "needs FP8 products";
    check(true);
}

}  // namespace
}  // namespace llmc
