// Vectorised host loops without -march flags: the loader picks the widest clone that the CPU runs.
#pragma once

// The build turns contraction off, so every clone rounds alike and gives the same bits.
// x86-64-v4 is AVX-512 with the 16-bit operations that BF16 needs. GCC inlines nothing into such a clone unless told.
#if defined(__x86_64__) && !defined(__clang__) && defined(LLMC_AVX2_LOOPS)  // for benchmarks: the loader has no switch
#define LLMC_VECTORIZED __attribute__((flatten, target_clones("avx2", "default")))
#elif defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define LLMC_VECTORIZED __attribute__((flatten, target_clones("arch=x86-64-v4", "avx2", "default")))
#elif defined(__x86_64__) && !defined(__clang__)
#define LLMC_VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define LLMC_VECTORIZED
#endif

// For helpers of such a loop: unless inlined, they would use only the baseline instructions.
#define LLMC_INLINE inline __attribute__((always_inline))

namespace llmc {

// The instruction sets of the kernels that are chosen by hand. Avx2 includes FMA.
enum class Simd { Portable, Avx2, Avx512 };

// The widest that the CPU has, and that the variable LLMC_MAX_SIMD allows.
Simd widest_simd();

}  // namespace llmc
