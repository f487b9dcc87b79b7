#include <gtest/gtest.h>

#include <numeric>

#include "dev/test/serial_init.h"
#include "llmc/base/checksum.h"
#include "llmc/random/jump_ahead.h"
#include "llmc/random/normal.h"
#include "llmc/random/weight_noise.h"

namespace llmc {
namespace {

TEST(Mt19937, IsTheStandardGenerator) {
    Mt19937 ours(42);
    std::mt19937 standard(42);
    for (int i = 0; i < 2000; i++) ASSERT_EQ(ours.next(), standard()) << i;
}

TEST(Mt19937, ShufflesAsLlmcDoes) {
    std::vector<uint32_t> items(10);
    std::iota(items.begin(), items.end(), 0);
    Mt19937 rng(42);
    shuffle(items, rng);
    EXPECT_EQ(items, (std::vector<uint32_t>{1, 3, 9, 7, 6, 0, 8, 4, 5, 2}));
}

TEST(JumpAhead, LandsWhereTheSerialStreamIs) {
    for (const uint32_t seed : {0U, 42U, 0xffffffffU}) {
        const Mt19937Stream stream(seed);
        for (const uint64_t position : {0, 1, 623, 624, 19936, 19937, 19938, 1000003}) {
            std::mt19937 serial(seed);
            serial.discard(position);
            Mt19937 jumped = stream.at(position);
            for (int i = 0; i < 700; i++) ASSERT_EQ(jumped.next(), serial()) << position;
        }
    }
}

TEST(JumpAhead, PassesTwoToThe32) {
    // What std::mt19937(42) gives after discard(7300000001), which is too slow to repeat here.
    Mt19937 jumped = Mt19937Stream(42).at(7300000001);
    for (const uint32_t expected : {4170697082U, 4010042375U, 2463115459U}) EXPECT_EQ(jumped.next(), expected);
}

TEST(Normals, MatchLibmAtAnyLengthAndLeaveTheStreamInStep) {
    for (const int64_t count : {16, 17, 24, 31, 512, 520, 1000, 100008}) {
        std::vector<float> got(count), want(count);
        Mt19937 ours(42);
        std::mt19937 standard(42);
        fill_normal({got.data(), {count}}, ours, 0.02F);
        serial_normals(want.data(), count, standard, 0.02F);
        for (int64_t i = 0; i < count; i++) ASSERT_NEAR(got[i], want[i], 1e-7) << i << " of " << count;
        const uint32_t next = standard();
        EXPECT_EQ(ours.next(), next);
        EXPECT_EQ(Mt19937Stream(42).at(draws_for_normals(count)).next(), next);
    }
}

TEST(Normals, HaveTheSameBitsOnEveryInstructionSet) {
    for (int simd = 0; simd <= int(widest_simd()); simd++) {
        std::vector<float> values(1000008);
        Mt19937 rng(42);
        fill_normal({values.data(), {int64_t(values.size())}}, rng, 0.02F, Simd(simd));
        // One value for every machine and release: a seed's weights are part of the interface.
        EXPECT_EQ(Checksum().add(values.data(), int64_t(4 * values.size())).value(), 13145267694071813292U) << simd;
    }
}

TEST(Normals, StartWithPyTorchsValues) {
    float values[16];
    Mt19937 rng(42);
    fill_normal({values, {16}}, rng, 0.02F);
    EXPECT_NEAR(values[0], 0.03853830, 1e-8);
    EXPECT_NEAR(values[1], 0.02974568, 1e-8);
    EXPECT_NEAR(values[8], -0.01504272, 1e-8);
}

TEST(Rounding, NearestTiesToEvenAndKeepsNan) {
    EXPECT_EQ(to_float(round_to<bf16>(1 + 0x1p-8F)), 1);
    EXPECT_EQ(to_float(round_to<bf16>(1 + 0x3p-8F)), 1 + 0x1p-6F);
    EXPECT_EQ(to_float(round_to<bf16>(-1e5F)), -99840);
    const auto all_ones = bit_cast<float>(0xffffffffU);
    EXPECT_TRUE(std::isnan(to_float(round_to<bf16>(all_ones))));
    EXPECT_TRUE(std::isnan(to_float(round_stochastically(all_ones, 0xffff))));
    EXPECT_EQ(to_float(round_stochastically(INFINITY, 0xffff)), INFINITY);
}

TEST(Rounding, StochasticIsExactlyUnbiased) {
    for (const float value : {1.0F, 1.001F, -0.3F, 1.9999F}) {
        double sum = 0;
        for (int noise = 0; noise <= 0xffff; noise++) sum += to_float(round_stochastically(value, uint16_t(noise)));
        EXPECT_EQ(sum / 65536, value);
    }
}

TEST(Xorshift, SkipsAsItDraws) {
    for (const uint64_t draws : {0, 1, 2, 17, 255, 1000003}) {
        Xorshift drawn{1337}, skipped{1337};
        for (uint64_t i = 0; i < draws; i++) drawn.next();
        skipped.skip(draws);
        EXPECT_EQ(skipped.state, drawn.state) << draws;
    }
    Xorshift round_trip{1337};
    round_trip.skip(UINT64_MAX);  // its period
    EXPECT_EQ(round_trip.state, 1337U);
}

TEST(WeightNoise, FollowsTheSeedAndTheStep) {
    const auto seeds = [](uint64_t seed, int64_t step) { return weight_noise_seeds(update_key(seed, step, 16), 16); };
    EXPECT_NE(seeds(42, 5), seeds(43, 5));
    EXPECT_NE(seeds(42, 5), seeds(42, 6));
}

// Without master weights, small updates get through only if each weight meets fair noise from step to step.
TEST(WeightNoise, IsUniformOverTheStepsForOneWeight) {
    constexpr int kSteps = 16000;
    for (const int64_t index : {0, 1, 511, 512, 1000000}) {
        std::array<int, 16> counts{};
        for (int step = 0; step < kSteps; step++) {
            const WeightNoise noise{weight_noise_seeds(update_key(42, step, 16), 16)[4], 3, 0};
            counts.at(noise.at(noise.position(index)) >> 12)++;
        }
        for (const int count : counts) EXPECT_NEAR(count, 1000, 150) << index;  // five standard deviations
    }
}

}  // namespace
}  // namespace llmc
