// Stochastic rounding to BF16. The noise is a hash of what is being rounded, not a generator's
// output, so there is no state to save and no dependence on threads, layout or rank.
#pragma once
#include <cstdint>

#include "llmc/base/numeric.h"

namespace llmc {

// The finaliser of SplitMix64.
LLMC_HOST_DEVICE uint64_t mix64(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

// The weights have noise of their own, in weight_noise.h.
enum class RoundedBuffer : uint64_t { Gradients = 1, FirstMoment, SecondMoment, ReducedGradients, Dropout };

// A step's key is combined with a RoundedBuffer or a micro-batch's number. The numbers start here, so as not to
// collide.
constexpr int64_t kFirstMicroBatchKey = 16;

struct RoundingKey {
    uint64_t value = 0;

    LLMC_HOST_DEVICE RoundingKey with(uint64_t part) const { return {mix64(value + (part + 1) * 0x9e3779b97f4a7c15)}; }
    LLMC_HOST_DEVICE RoundingKey with(RoundedBuffer buffer) const { return with(uint64_t(buffer)); }

    // Four 16-bit noise values, for the elements at global indices 4 * group to 4 * group + 3.
    LLMC_HOST_DEVICE uint64_t noise(int64_t group) const { return with(uint64_t(group)).value; }
};

// Rounds away from zero with the probability that keeps the mean. NaN and infinity stay as they are.
LLMC_HOST_DEVICE bf16 round_stochastically(float value, uint16_t noise) {
    const auto bits = bit_cast<uint32_t>(value);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return {uint16_t(is_nan ? 0x7fff : (bits + noise) >> 16)};
}

}  // namespace llmc
