// The one FP8 intrinsic that the kernels use, from the formats' definitions.
#pragma once
#include <cuda_runtime.h>

#include <algorithm>

enum __nv_saturation_t { __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace emulator {

struct Fp8Format {
    int fraction_bits, least_exponent, largest_code;
};
constexpr Fp8Format kFp8Formats[] = {{3, -6, 0x7e}, {2, -14, 0x7b}};

inline float from_fp8(uint8_t bits, __nv_fp8_interpretation_t format) {
    const Fp8Format f = kFp8Formats[format];
    const int code = bits & 0x7f, binade = std::max((code >> f.fraction_bits) - 1, 0);
    if (code > f.largest_code) return NAN;
    const float size = ldexpf(float(code - (binade << f.fraction_bits)), f.least_exponent + binade - f.fraction_bits);
    return bits & 0x80 ? -size : size;
}

// To nearest even, and saturating.
inline uint8_t to_fp8(float value, __nv_fp8_interpretation_t format) {
    if (std::isnan(value)) return 0x7f;
    const Fp8Format f = kFp8Formats[format];
    const float size = std::min(fabsf(value), 1e6F);
    const int exponent = std::max(ilogbf(size), f.least_exponent);
    const int code =
        ((exponent - f.least_exponent) << f.fraction_bits) + int(nearbyintf(ldexpf(size, f.fraction_bits - exponent)));
    return uint8_t(std::min(code, f.largest_code) | (std::signbit(value) ? 0x80 : 0));
}

}  // namespace emulator

inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t /*saturation*/,
                                         __nv_fp8_interpretation_t format) {
    return uint16_t(emulator::to_fp8(pair.x, format) | emulator::to_fp8(pair.y, format) << 8);
}
