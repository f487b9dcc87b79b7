// The two storage types of the trainer, and integer helpers. Usable in host and device code.
#pragma once
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define LLMC_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define LLMC_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace llmc {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kGiB = int64_t{1} << 30;

LLMC_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LLMC_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class To, class From>
LLMC_HOST_DEVICE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// The upper half of a float.
struct bf16 {
    uint16_t bits;
};

LLMC_HOST_DEVICE float to_float(float value) { return value; }
LLMC_HOST_DEVICE float to_float(bf16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

// Rounds to nearest, ties to even. NaN stays NaN.
template <class T>
LLMC_HOST_DEVICE T round_to(float value) {
    if constexpr (std::is_same_v<T, float>) {
        return value;
    } else {
        const auto bits = bit_cast<uint32_t>(value);
        const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
        return {uint16_t(is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    }
}

enum class DType { FP32, BF16 };

template <class T>
constexpr DType kDTypeOf = std::is_same_v<std::remove_const_t<T>, bf16> ? DType::BF16 : DType::FP32;

LLMC_HOST_DEVICE constexpr int64_t size_of(DType dtype) { return dtype == DType::FP32 ? 4 : 2; }
constexpr const char* name_of(DType dtype) { return dtype == DType::FP32 ? "FP32" : "BF16"; }

}  // namespace llmc
