#include "llmc/random/normal.h"

#include <algorithm>

namespace llmc {
namespace {

constexpr int kHalf = kNormalBlock / 2;
constexpr int kBatch = 512;  // values a pass; its arrays stay in the first-level cache

// ln x for x in (0, 1]: x = m 2^e with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
LLMC_INLINE float log_unit(float x) {
    constexpr int32_t kSqrtHalf = 0x3f3504f3;
    const auto bits = bit_cast<int32_t>(x);
    const int32_t e = (bits - kSqrtHalf) >> 23;
    const auto m = bit_cast<float>(bits - e * (1 << 23));
    const float z = (m - 1) / (m + 1), zz = z * z;
    return float(e) * 0.69314718F + z * (2 + zz * (2.F / 3 + zz * (2.F / 5 + zz * (2.F / 7 + zz * (2.F / 9)))));
}

// Branch-free and without libm, so that it vectorises and is the same on every machine.
LLMC_INLINE void box_muller(float& x, float& y, uint32_t radius_word, uint32_t angle_word, float sigma) {
    constexpr uint32_t kLow24 = 0xffffff;
    const float u = float(int32_t(Mt19937::temper(radius_word) & kLow24)) * 0x1p-24F;
    const float radius = __builtin_sqrtf(-2 * log_unit(1 - u)) * sigma;

    // The angle is a whole number of 2^-24 turns, so taking out the nearest quarter turn is exact.
    const auto turn = int32_t(Mt19937::temper(angle_word) & kLow24);
    const int32_t quarter = (turn + (1 << 21)) >> 22;
    const float t = float(turn - (quarter << 22)) * (6.28318530718F * 0x1p-24F), tt = t * t;
    const float sine = t + t * tt * (-1.F / 6 + tt * (1.F / 120 + tt * (-1.F / 5040 + tt * (1.F / 362880))));
    const float cosine = 1 + tt * (-1.F / 2 + tt * (1.F / 24 + tt * (-1.F / 720 + tt * (1.F / 40320))));

    const auto c = bit_cast<uint32_t>(radius * cosine), s = bit_cast<uint32_t>(radius * sine);
    const uint32_t swap = (c ^ s) & -uint32_t(quarter & 1);
    x = bit_cast<float>(c ^ swap ^ (uint32_t(quarter + 1) & 2) << 30);
    y = bit_cast<float>(s ^ swap ^ (uint32_t(quarter) & 2) << 30);
}

// Word j of a block pairs with word j + 8. Gathering the halves lets vectors be wider than 8.
LLMC_INLINE void transform(float* out, const uint32_t* words, int64_t blocks, float sigma) {
    alignas(64) uint32_t radius_words[kBatch / 2], angle_words[kBatch / 2];
    alignas(64) float x[kBatch / 2], y[kBatch / 2];
    constexpr size_t kHalfBytes = kHalf * sizeof(float);
    for (int64_t b = 0; b < blocks; b++) {
        memcpy(radius_words + b * kHalf, words + b * kNormalBlock, kHalfBytes);
        memcpy(angle_words + b * kHalf, words + b * kNormalBlock + kHalf, kHalfBytes);
    }
    for (int64_t i = 0; i < blocks * kHalf; i++) box_muller(x[i], y[i], radius_words[i], angle_words[i], sigma);
    for (int64_t b = 0; b < blocks; b++) {
        memcpy(out + b * kNormalBlock, x + b * kHalf, kHalfBytes);
        memcpy(out + b * kNormalBlock + kHalf, y + b * kHalf, kHalfBytes);
    }
}

using Transform = void (*)(float*, const uint32_t*, int64_t, float);

void transform_portable(float* out, const uint32_t* words, int64_t blocks, float sigma) {
    transform(out, words, blocks, sigma);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) void transform_avx2(float* out, const uint32_t* words, int64_t blocks, float sigma) {
    transform(out, words, blocks, sigma);
}

__attribute__((target("avx512f"))) void transform_avx512(float* out, const uint32_t* words, int64_t blocks,
                                                         float sigma) {
    transform(out, words, blocks, sigma);
}
constexpr Transform kTransforms[] = {transform_portable, transform_avx2, transform_avx512};
#else
constexpr Transform kTransforms[] = {transform_portable};
#endif

}  // namespace

void fill_normal(Span<float> out, Mt19937& rng, float sigma, Simd simd) {
    alignas(64) uint32_t words[kBatch];
    const auto draw = [&](int64_t first, int64_t count) {
        rng.fill_untempered(words, count);
        kTransforms[int(simd)](out.data + first, words, count / kNormalBlock, sigma);
    };
    const int64_t count = out.size();
    for (int64_t first = 0; first < count; first += kBatch) draw(first, std::min<int64_t>(kBatch, count - first));
    if (count % kNormalBlock != 0) draw(count - kNormalBlock, kNormalBlock);
}

}  // namespace llmc
