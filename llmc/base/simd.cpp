#include "llmc/base/simd.h"

#include <algorithm>
#include <cstdlib>

#include "llmc/base/error.h"

namespace llmc {
namespace {

Simd simd_of_processor() {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return Simd::Avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Simd::Avx2;
#endif
    return Simd::Portable;
}

Simd allowed_simd() {
    const char* variable = getenv("LLMC_MAX_SIMD");
    const std::string name = variable ? variable : "";
    if (name.empty() || name == "avx512") return Simd::Avx512;
    if (name == "avx2") return Simd::Avx2;
    if (name == "none") return Simd::Portable;
    fail("LLMC_MAX_SIMD is '{}'; use avx512, avx2 or none, or unset it", name);
}

}  // namespace

Simd widest_simd() {
    static const Simd widest = std::min(simd_of_processor(), allowed_simd());
    return widest;
}

}  // namespace llmc
