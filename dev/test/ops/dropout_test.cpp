// Dropout, alone and inside the norms' ops, and the gathering of rows.
#include <algorithm>

#include "dev/test/ops/harness.h"

namespace llmc {
namespace {

// Its first row puts the elements' indices past 2^32.
const Dropout kDropout = Dropout::of(0.3, RoundingKey().with(5), int64_t{1} << 30);
constexpr std::array<int64_t, 2> kDropoutShapes[] = {{1, 8}, {77, 72}, {9, 2888}};

TEST_F(OpTest, DropoutKeepsTheDefinedElementsInPlaceToo) {
    for (const auto& [N, C] : kDropoutShapes) {
        const auto x = random({N, C}), y = nans({N, C});
        const Values want = dropped(get(x), kDropout, C);
        EXPECT_EQ(ops->dropout(y, x, {}).data, x.data);
        EXPECT_EQ(ops->dropout(y, x, kDropout).data, y.data);
        ops->dropout(x, x, kDropout);
        EXPECT_TRUE(close(get(y), want, kRounding, 0));
        EXPECT_TRUE(close(get(x), get(y), 0, 0));
    }
}

// Four standard deviations of a share of 65,536 draws are under 0.008.
TEST(DropoutMasks, HaveTheRateAndAreIndependentFromPlaceToPlace) {
    const Values ones(65536, 1), here = dropped(ones, kDropout.at(1), 256), there = dropped(ones, kDropout.at(2), 256);
    const Values either = dropped(here, kDropout.at(2), 256);
    const auto zeros = [](const Values& values) { return double(std::count(values.begin(), values.end(), 0)) / 65536; };
    EXPECT_NEAR(zeros(here), 0.3, 0.008);
    EXPECT_NEAR(zeros(there), 0.3, 0.008);
    EXPECT_NEAR(zeros(either), 1 - 0.7 * 0.7, 0.008);
}

TEST_F(OpTest, TheNormsApplyDropoutToTheBranchOnly) {
    for (const auto& [N, C] : kDropoutShapes) {
        const auto residual = random({N, C}), branch = random({N, C}), dy = random({N, C});
        const NormWeights w{random({C}), random({C})};
        const NormActivations a{nans({N, C}), nans({N, C}), nans<float>({N, 2})};
        ops->add_layernorm(a, residual, branch, w, kDropout);
        const Values want = reference::add(get(residual), dropped(get(branch), kDropout, C));
        EXPECT_TRUE(close(get(a.x), want, kRounding, 6 * kRounding));  // the branch may be rounded before the sum
        EXPECT_TRUE(close(get(a.y), reference::layernorm(get(a.x), get(w.gain), get(w.bias)).y, kRounding, 1e-5));

        const Values dstream = get(random({N, C}));
        const auto backward = [&, N = N, C = C](const Dropout& dropout) {
            const auto dx = rounded(dstream, {N, C});
            const auto dbias = random_grad({C}, true);
            ops->branch_layernorm_backward(dx, dbias, {random_grad({C}, true), random_grad({C}, true)}, dy, a, w,
                                           dropout);
            EXPECT_TRUE(
                close(get(dbias), reference::column_sums(dropped(dstream, dropout, C), C), 2e-6, 1e-6 * double(N)));
            return get(dx);
        };
        EXPECT_TRUE(close(backward(kDropout), backward({}), 0, 0));
    }
}

TEST_F(OpTest, GatheredRowsAreCopiesOrZeros) {
    configure({{1, 100, 1, 8}, 0, DType::FP32, false, false});
    for (const auto& [N, C] : kDropoutShapes) {
        const auto x = random({N, C});
        const Values from = get(x);
        std::vector<int32_t> rows = random_tokens(100, N + 1);
        Values want;
        for (int32_t& row : rows) {
            row--;
            for (int64_t c = 0; c < C; c++) want.push_back(row < 0 ? 0 : from[row * C + c]);
        }
        const auto y = nans({100, C});
        ops->gather_rows(y, x, rows);
        EXPECT_TRUE(close(get(y), want, 0, 0));
    }
}

}  // namespace
}  // namespace llmc
