// Normal deviates as llm.c and PyTorch draw them: Box-Muller on blocks of 16 uniforms.
#pragma once
#include <vector>

#include "llmc/base/simd.h"
#include "llmc/base/tensor.h"
#include "llmc/random/mt19937.h"

namespace llmc {

constexpr int64_t kNormalBlock = 16;

// How many outputs of the generator `count` values use. If 16 does not divide it, the last 16 are drawn again.
constexpr int64_t draws_for_normals(int64_t count) { return count % kNormalBlock == 0 ? count : count + kNormalBlock; }

// Fills at least 16 host values. A long fill may be cut into several at multiples of 16.
// Every instruction set gives the same bits.
void fill_normal(Span<float> out, Mt19937& rng, float sigma, Simd simd = widest_simd());

}  // namespace llmc
