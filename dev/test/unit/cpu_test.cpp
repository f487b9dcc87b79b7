#include "llmc/cpu/gemm.h"

#include <gtest/gtest.h>

#include <random>

namespace llmc {
namespace {

// Each array ends with its last value, so that the sanitizer sees any packing that reads past it.
struct Operands {
    int64_t m, n, k;
    bool a_transposed, b_transposed, adds;
    int64_t a_stride = (a_transposed ? m : k) + 3, b_stride = (b_transposed ? k : n) + 5, c_stride = n + 2;
    std::vector<float> a = a_transposed ? draw(k, m, a_stride) : draw(m, k, a_stride);
    std::vector<float> b = b_transposed ? draw(n, k, b_stride) : draw(k, n, b_stride), c = draw(m, n, c_stride);

    static std::vector<float> draw(int64_t rows, int64_t columns, int64_t stride) {
        std::minstd_rand rng(rows * stride);
        std::vector<float> values((rows - 1) * stride + columns);
        for (float& value : values) value = float(rng() % 2001) / 1000 - 1;
        return values;
    }

    Gemm gemm() const {
        return {{a.data(), a_stride, a_transposed}, {b.data(), b_stride, b_transposed}, m, n, k, adds};
    }

    // What c should become, between its rows too.
    double expected(int64_t at) const {
        const int64_t row = at / c_stride, column = at % c_stride;
        if (column >= n) return c[at];
        const float* from_a = &a[a_transposed ? row : row * a_stride];
        const float* from_b = &b[b_transposed ? column * b_stride : column];
        double sum = adds ? c[at] : 0;
        for (int64_t i = 0; i < k; i++)
            sum += double(from_a[a_transposed ? i * a_stride : i]) * from_b[b_transposed ? i : i * b_stride];
        return sum;
    }
};

// Every height of a tile, both widths and a cut one, several blocks and slices, and rows of a that are 2 KiB apart.
std::vector<Operands> awkward_products() {
    std::vector<Operands> products;
    for (const auto [m, n, k] : {std::array<int64_t, 3>{1, 1, 1},
                                 {2, 83, 7},
                                 {3, 211, 33},
                                 {10, 80, 17},
                                 {11, 64, 16},
                                 {13, 90, 509},
                                 {2, 130, 650}}) {
        for (int form = 0; form < 8; form++) products.push_back({m, n, k, bool(form & 1), bool(form & 2), form > 3});
    }
    return products;
}

TEST(OwnGemm, IsRightAndGivesTheSameBitsAtEveryWidthAndInAnyTiles) {
    if (widest_simd() == Simd::Portable) GTEST_SKIP() << "this CPU has no AVX2";
    for (const Operands& p : awkward_products()) {
        SCOPED_TRACE(testing::Message() << p.m << " x " << p.n << " x " << p.k << ", transposed " << p.a_transposed
                                        << p.b_transposed << ", adds " << p.adds);
        const Gemm g = p.gemm();
        std::vector<float> whole = p.c, in_parts = p.c;
        ASSERT_TRUE(own_gemm(whole.data(), p.c_stride, g, Simd::Avx2));
        // Each of the k roundings is of a sum that seldom passes 8.
        for (size_t at = 0; at < whole.size(); at++)
            ASSERT_NEAR(whole[at], p.expected(at), 0x1p-20 * std::sqrt(p.k)) << at;

        for (int64_t row = 0; row < p.m; row += 7) {
            for (int64_t column = 0; column < p.n; column += 150) {
                const int64_t m = std::min<int64_t>(7, p.m - row), n = std::min<int64_t>(150, p.n - column);
                own_gemm(&in_parts[row * p.c_stride + column], p.c_stride,
                         {g.a.from(row, 0), g.b.from(0, column), m, n, p.k, p.adds});
            }
        }
        ASSERT_EQ(in_parts, whole);
    }
}

TEST(ExpApprox, IsAccurateAndKeepsItsEnds) {
    for (int i = -6000; i <= 6000; i++) {
        const float x = float(i) / 100;
        ASSERT_NEAR(exp_approx(x) / std::exp(double(x)), 1, 0x1p-22) << x;
    }
    for (const float low : {-60.001F, -1e30F, -INFINITY}) EXPECT_EQ(exp_approx(low), 0);
    for (const float high : {60.001F, 1e30F, INFINITY}) EXPECT_EQ(exp_approx(high), exp_approx(60));
    for (const float nan : {NAN, -NAN}) EXPECT_TRUE(std::isnan(exp_approx(nan)));
}

}  // namespace
}  // namespace llmc
