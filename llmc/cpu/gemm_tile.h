// The innermost step of our own FP32 product on x86: a tile of sums that stays in registers.
#pragma once
#include <immintrin.h>

#include "llmc/cpu/kernel.h"

#define LLMC_AVX2 __attribute__((target("avx2,fma")))
#define LLMC_AVX512 __attribute__((target("avx2,fma,avx512f")))
// The sanitizers check the packing. Checking the tiles too would make a whole step several times slower.
#define LLMC_UNCHECKED __attribute__((no_sanitize("address", "undefined")))

namespace llmc::own {

constexpr int kTileRows = 6;
constexpr int64_t kLine = 16;  // floats in a cache line

// Into the second-level cache, since it is too soon for the first.
LLMC_INLINE void prefetch(const float* line) { __builtin_prefetch(line, 0, 2); }

// Rows of floats in memory.
struct Rows {
    const float* data = nullptr;
    int64_t stride = 0, count = 0, width = 0;
};

// Asks for the lines of some rows, one at each call. Spread among the multiplications, the fetches cost nothing, and
// a burst of them would stall the core.
class Prefetcher {
public:
    Prefetcher() = default;
    explicit Prefetcher(const Rows& rows) : rows_(rows) {}

    // False if none is left.
    LLMC_UNCHECKED LLMC_INLINE bool fetch_line() {
        if (rows_.count == 0) return false;
        prefetch(rows_.data + column_);
        column_ += kLine;
        if (column_ >= rows_.width) column_ = 0, rows_.data += rows_.stride, rows_.count--;
        return true;
    }

private:
    Rows rows_;
    int64_t column_ = 0;
};

// c (rows, Isa::kColumns) = a (rows, depth) b (depth, Isa::kColumns), or c += that. b is dense.
struct TileProduct {
    const float *a, *b;
    float* c;
    int64_t a_stride, c_stride, depth;
    bool adds;
    Prefetcher next_rows, next_a, next_b;  // what the next row of tiles reads, and what is packed next
    int row_fetches = 1;                   // lines of next_rows at a time
};

// With 6 rows, the sums and one row of b fill all 16 registers but two. The multiplication is in assembly because
// GCC would otherwise move the sums between registers, and spill some.
struct Avx2 {
    using Vector = __m256;
    static constexpr int kLanes = 8, kVectors = 2, kColumns = kLanes * kVectors;
    LLMC_AVX2 LLMC_UNCHECKED static void load(Vector& to, const float* from) { to = _mm256_loadu_ps(from); }
    LLMC_AVX2 LLMC_UNCHECKED static void store(float* to, const Vector& sum, bool adds) {
        _mm256_storeu_ps(to, adds ? sum + _mm256_loadu_ps(to) : sum);
    }
    LLMC_AVX2 LLMC_UNCHECKED static void add_product(Vector& sum, float a, const Vector& b) {
        asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(_mm256_set1_ps(a)), "v"(b));
    }
};

struct Avx512 {
    using Vector = __m512;
    static constexpr int kLanes = 16, kVectors = 4, kColumns = kLanes * kVectors;
    LLMC_AVX512 LLMC_UNCHECKED static void load(Vector& to, const float* from) { to = _mm512_loadu_ps(from); }
    LLMC_AVX512 LLMC_UNCHECKED static void store(float* to, const Vector& sum, bool adds) {
        _mm512_storeu_ps(to, adds ? sum + _mm512_loadu_ps(to) : sum);
    }
    LLMC_AVX512 LLMC_UNCHECKED static void add_product(Vector& sum, float a, const Vector& b) {
        asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_ps(a)), "v"(b));
    }
};

// Each sum takes its terms in order, one fused operation each, so the width of a vector changes no bit.
template <class Isa, int Height>
LLMC_UNCHECKED LLMC_INLINE void multiply_tile(TileProduct& t) {
    using Vector = typename Isa::Vector;
    constexpr int kVectors = Isa::kVectors, kLanes = Isa::kLanes, kStepsPerFetch = 32 / kVectors;
    const int64_t a_stride = t.a_stride, c_stride = t.c_stride;
    const float *a = t.a, *b = t.b;
    float* c = t.c;
    for (int r = 0; r < Height; r++) {
        for (int column = 0; column < Isa::kColumns; column += kLine) __builtin_prefetch(c + r * c_stride + column);
    }

    Vector sums[Height][kVectors] = {};
    const auto step = [&]() LLMC_UNCHECKED __attribute__((always_inline)) {
        Vector row[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; v++) Isa::load(row[v], b + v * kLanes);
#pragma GCC unroll 6
        for (int r = 0; r < Height; r++) {
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; v++) Isa::add_product(sums[r][v], a[r * a_stride], row[v]);
        }
        a++, b += Isa::kColumns;
    };
    int64_t left = t.depth;
    for (; left >= kStepsPerFetch; left -= kStepsPerFetch) {
        for (int i = 0; i < t.row_fetches; i++) t.next_rows.fetch_line();
        if (!t.next_b.fetch_line()) t.next_a.fetch_line();
#pragma GCC unroll 16
        for (int i = 0; i < kStepsPerFetch; i++) step();
    }
    for (; left > 0; left--) step();

    const bool adds = t.adds;
#pragma GCC unroll 6
    for (int r = 0; r < Height; r++, c += c_stride) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; v++) Isa::store(c + v * kLanes, sums[r][v], adds);
    }
}

template <int Height>
LLMC_AVX2 LLMC_UNCHECKED __attribute__((flatten)) void multiply_narrow_tile(TileProduct& t) {
    multiply_tile<Avx2, Height>(t);
}

template <int Height>
LLMC_AVX512 LLMC_UNCHECKED __attribute__((flatten)) void multiply_wide_tile(TileProduct& t) {
    multiply_tile<Avx512, Height>(t);
}

}  // namespace llmc::own
