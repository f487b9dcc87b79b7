#include "llmc/base/convert.h"

#include <algorithm>

#include "llmc/base/simd.h"

namespace llmc {
namespace {

LLMC_VECTORIZED void narrow(bf16* to, const float* from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i].bits = round_to<bf16>(from[i]).bits;
}

LLMC_VECTORIZED void widen(float* to, const bf16* from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = to_float(bf16{from[i].bits});
}

// NaN and infinity have every exponent bit set. The first loop has no early exit, so that it vectorises.
template <class Word>
LLMC_INLINE int64_t find_full_exponent(const std::byte* data, int64_t count, Word exponent) {
    const auto exponent_at = [&](int64_t i) {
        Word word;
        memcpy(&word, data + i * sizeof(Word), sizeof(Word));
        return Word(word & exponent);
    };
    Word largest = 0;
    for (int64_t i = 0; i < count; i++) largest = std::max(largest, exponent_at(i));
    if (largest != exponent) return -1;
    int64_t first = 0;
    while (exponent_at(first) != exponent) first++;
    return first;
}

}  // namespace

void convert(const Array& to, const Array& from) {
    if (to.dtype == from.dtype) {
        memcpy(to.data, from.data, from.bytes());
    } else if (to.dtype == DType::BF16) {
        narrow(reinterpret_cast<bf16*>(to.data), reinterpret_cast<const float*>(from.data), from.count);
    } else {
        widen(reinterpret_cast<float*>(to.data), reinterpret_cast<const bf16*>(from.data), from.count);
    }
}

// A subnormal half is an integer times 2^-24. Any other gets a float's exponent bias, or its largest exponent.
LLMC_VECTORIZED void widen_halves(float* to, const uint16_t* from, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const uint32_t magnitude = from[i] & 0x7fff, sign = uint32_t{from[i]} >> 15 << 31;
        const uint32_t normal = (magnitude << 13) + (magnitude < 0x7c00 ? 112 << 23 : 224 << 23);
        const auto subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24F);
        to[i] = bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
    }
}

LLMC_VECTORIZED int64_t find_non_finite(const Array& values) {
    return values.dtype == DType::FP32 ? find_full_exponent<int32_t>(values.data, values.count, 0x7f800000)
                                       : find_full_exponent<int16_t>(values.data, values.count, 0x7f80);
}

}  // namespace llmc
