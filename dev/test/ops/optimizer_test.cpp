#include "dev/test/ops/harness.h"

namespace llmc {
namespace {

constexpr OptimizerStep kStep{0.01F, 0.1F, 0.5F, 0.9F, 0.95F, 1e-8F, 3.69F, 7.01F, {12345}};

// A stochastic rounding may go to either neighbour.
constexpr double kOneStep = 2 * kRounding;

struct AdamWTest : OpTest {
    template <class State>
    void check(bool with_master) {
        constexpr int64_t kCount = 40000;
        const std::vector<ParameterRange> ranges{
            {0, 8, 800, true}, {128, 20008, 0, false}, {20224, 16384, 30000, true}};
        Values squares = normals(kCount);
        for (double& value : squares) value *= value;
        const auto weights = random({kCount});
        const auto master = nans<float>({kCount});
        const auto m = random<State>({kCount}), v = rounded<State>(squares, {kCount}), grads = random<State>({kCount});
        ops->widen(array(master), array(weights));
        EXPECT_EQ(get(master), get(weights));

        Values want_w = get(weights), want_m = get(m), want_v = get(v);
        const Values g = get(grads);
        for (const ParameterRange& range : ranges) {
            for (int64_t i = range.offset; i < range.offset + range.count; i++) {
                want_m[i] = 0.9 * want_m[i] + 0.1 * 0.5 * g[i];
                want_v[i] = 0.95 * want_v[i] + 0.05 * 0.25 * g[i] * g[i];
                const double direction = want_m[i] * 3.69 / (std::sqrt(want_v[i] * 7.01) + 1e-8);
                want_w[i] -= 0.01 * (direction + (range.decay ? 0.1 * want_w[i] : 0));
            }
        }
        ops->adamw({array(weights), with_master ? array(master) : Array(), array(m), array(v), array(grads)}, ranges,
                   kStep);
        const double state_error = std::is_same_v<State, float> ? 2e-6 : kOneStep;
        EXPECT_TRUE(close(get(m), want_m, state_error, 2e-7));
        EXPECT_TRUE(close(get(v), want_v, state_error, 0));
        EXPECT_TRUE(close(get(weights), want_w, kOneStep, 1e-6));
        EXPECT_TRUE(!with_master || close(get(master), want_w, 2e-6, 1e-6));
    }

    // Weights of 1 after a step of -`rate`, for a range that lies at `offset` and has global index `first_index`.
    Values step_from_one(int64_t count, float rate, int64_t offset, int64_t first_index) {
        const auto filled = [&](auto type, double value) {
            Array values = array(rounded<decltype(type)>(Values(count, value), {count}));
            values.data = values.at(-offset);  // only the range itself exists
            return values;
        };
        const OptimizerArrays arrays{filled(floatX(), 1), {}, filled(0.F, 0), filled(0.F, 0), filled(0.F, 1)};
        ops->adamw(arrays, {{offset, count, first_index, false}}, {rate, 0, 1, 0, 0, 0, 1, 1, kStep.key});
        return read(device, {arrays.weights.at(offset), kPrecision, count});
    }
};

TEST_F(AdamWTest, WithMasterWeights) {
    if (!kBf16) GTEST_SKIP() << "FP32 weights are their own master";
    check<float>(true);
}
TEST_F(AdamWTest, WithoutMasterWeights) { check<float>(false); }
TEST_F(AdamWTest, WithStateOfTheWeightsType) { check<floatX>(false); }

TEST_F(AdamWTest, UpdatesBelowTheLastPlaceKeepTheirMean) {
    const Values weights = step_from_one(65536, 0x1p-11F, 0, 0);
    // In BF16 one weight in eight drops by 2^-8: the mean's standard deviation is 5e-6.
    EXPECT_NEAR(reference::column_sums(weights, 1)[0] / 65536, 1 - 0x1p-11, 2e-5);
}

TEST_F(AdamWTest, RoundingFollowsTheGlobalIndexPastTwoToThe32) {
    constexpr int64_t kFar = int64_t{5} << 30;
    const Values far = step_from_one(1024, 0x1p-9F, kFar, kFar);
    EXPECT_TRUE(close(far, Values(1024, 1 - 0x1p-9), kOneStep, 0));
    EXPECT_EQ(Values(far.begin() + 24, far.end()), step_from_one(1000, 0x1p-9F, 0, kFar + 24));
    EXPECT_EQ(far != step_from_one(1024, 0x1p-9F, 0, kFar % (int64_t{1} << 32)), kBf16);
}

TEST_F(AdamWTest, NeverMakesAWeightNonFinite) {
    EXPECT_EQ(step_from_one(8, INFINITY, 0, 0), Values(8, 1));
    EXPECT_EQ(step_from_one(8, 3.4e38F, 0, 0), Values(8, 1));
}

}  // namespace
}  // namespace llmc
