// Our own FP32 product, for AVX2 and AVX-512. A block of b is packed to stay in the second-level cache, and the rows of
// a pass over it, six at a time. Unlike a library, it reads a where it lies, and it fetches the next block from memory
// while it multiplies this one. That counts in training, where each weight comes from memory and is used a few hundred
// times.
#include "llmc/cpu/gemm.h"

#ifdef __x86_64__
#include <utility>

#include "llmc/cpu/gemm_tile.h"

namespace llmc {
namespace own {
namespace {

constexpr int64_t kMostDepth = 320, kBlockColumns = 128;  // at most 160 KiB of b

// The memory of a part of a matrix.
Rows rows_of(const Matrix& matrix, int64_t rows, int64_t columns) {
    if (matrix.transposed) std::swap(rows, columns);
    return {reinterpret_cast<const float*>(matrix.values.data), matrix.stride, rows, columns};
}

// Turns 8 rows of 4 values into 4 rows of 8.
LLMC_AVX2 LLMC_INLINE void transpose_8x4(float* to, int64_t to_stride, const float* from, int64_t stride) {
    __m256 rows[4];
    for (int r = 0; r < 4; r++) {
        rows[r] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + r * stride)),
                                       _mm_loadu_ps(from + (r + 4) * stride), 1);
    }
    const __m256 low01 = _mm256_unpacklo_ps(rows[0], rows[1]), high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
    const __m256 low23 = _mm256_unpacklo_ps(rows[2], rows[3]), high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
    _mm256_storeu_ps(to, _mm256_shuffle_ps(low01, low23, 0x44));
    _mm256_storeu_ps(to + to_stride, _mm256_shuffle_ps(low01, low23, 0xee));
    _mm256_storeu_ps(to + 2 * to_stride, _mm256_shuffle_ps(high01, high23, 0x44));
    _mm256_storeu_ps(to + 3 * to_stride, _mm256_shuffle_ps(high01, high23, 0xee));
}

LLMC_AVX2 void transpose(float* to, int64_t to_stride, Rows from) {
    const int64_t whole_rows = from.count / 8 * 8, whole_columns = from.width / kLine * kLine;
    for (int64_t r = 0; r < whole_rows; r += 8) {
        for (int64_t column = 0; column < whole_columns; column += kLine) {
            const float* lines = from.data + r * from.stride + column;
            for (int below = 8; below < 16; below++) prefetch(lines + below * from.stride);
#pragma GCC unroll 4
            for (int i = 0; i < kLine; i += 4)
                transpose_8x4(to + (column + i) * to_stride + r, to_stride, lines + i, from.stride);
        }
    }
    for (int64_t r = 0; r < from.count; r++) {
        for (int64_t column = r < whole_rows ? whole_columns : 0; column < from.width; column++)
            to[column * to_stride + r] = from.data[r * from.stride + column];
    }
}

LLMC_AVX2 LLMC_INLINE void copy_rows(float* to, int64_t to_stride, Rows from) {
    const int64_t whole_columns = from.width / kLine * kLine;
    for (int64_t column = 0; column < whole_columns; column += kLine) {
        for (int64_t r = 0; r < from.count; r++) {
            for (const int64_t at : {column, column + 8})
                _mm256_storeu_ps(to + r * to_stride + at, _mm256_loadu_ps(from.data + r * from.stride + at));
        }
    }
    for (int64_t r = 0; r < from.count && whole_columns < from.width; r++)
        std::copy_n(from.data + r * from.stride + whole_columns, from.width - whole_columns,
                    to + r * to_stride + whole_columns);
}

// A block of b is packed as panels, each as wide as a tile. The wide ones come first, and zeros fill up the last.
struct Panels {
    float* data;
    int64_t depth, columns, wide_columns;

    int64_t width_at(int64_t column) const { return column < wide_columns ? Avx512::kColumns : Avx2::kColumns; }
    float* at(int64_t column) const { return data + column * depth; }
};

LLMC_AVX2 void pack(Panels to, const Matrix& b) {
    // Rows that lie far apart are taken a few at a time, so that memory is read along them.
    const int64_t group = b.transposed ? to.depth : 8;
    const int64_t cut = to.columns % Avx2::kColumns;
    if (cut > 0) std::fill_n(to.at(to.columns - cut), to.depth * Avx2::kColumns, 0.F);
    for (int64_t k = 0; k < to.depth; k += group) {
        for (int64_t column = 0; column < to.columns; column += to.width_at(column)) {
            const int64_t width = to.width_at(column);
            const Rows from =
                rows_of(b.from(k, column), std::min(group, to.depth - k), std::min(width, to.columns - column));
            float* panel = to.at(column) + k * width;
            b.transposed ? transpose(panel, width, from) : copy_rows(panel, width, from);
        }
    }
}

using TileKernel = void (*)(TileProduct&);
constexpr TileKernel kNarrowKernels[] = {multiply_narrow_tile<1>, multiply_narrow_tile<2>, multiply_narrow_tile<3>,
                                         multiply_narrow_tile<4>, multiply_narrow_tile<5>, multiply_narrow_tile<6>};
constexpr TileKernel kWideKernels[] = {multiply_wide_tile<1>, multiply_wide_tile<2>, multiply_wide_tile<3>,
                                       multiply_wide_tile<4>, multiply_wide_tile<5>, multiply_wide_tile<6>};

// A tile that reaches past c's last column is computed on a copy.
void multiply_cut_tile(TileProduct t, int64_t height, int64_t width) {
    float copy[kTileRows][Avx2::kColumns] = {};
    float* c = std::exchange(t.c, copy[0]);
    const int64_t stride = std::exchange(t.c_stride, Avx2::kColumns);
    for (int64_t r = 0; r < height && t.adds; r++) std::copy_n(c + r * stride, width, copy[r]);
    kNarrowKernels[height - 1](t);
    for (int64_t r = 0; r < height; r++) std::copy_n(copy[r], width, c + r * stride);
}

// `t` is the block's first tile.
void multiply_block(TileProduct t, int64_t m, const Panels& b) {
    // A narrow tile fetches once for each line's worth of depth, and a wide one twice. A row of few tiles must take
    // more.
    const int64_t fetches =
        2 * b.wide_columns / Avx512::kColumns + ceil_div(b.columns - b.wide_columns, Avx2::kColumns);
    t.row_fetches = int(ceil_div(kTileRows, fetches));
    float* c = t.c;
    for (int64_t row = 0; row < m; row += kTileRows, t.a += kTileRows * t.a_stride, c += kTileRows * t.c_stride) {
        const int64_t height = std::min<int64_t>(kTileRows, m - row), below = m - row - height;
        t.next_rows = Prefetcher({t.a + height * t.a_stride, t.a_stride, std::min<int64_t>(kTileRows, below), t.depth});
        for (int64_t column = 0; column < b.columns; column += b.width_at(column)) {
            t.b = b.at(column), t.c = c + column;
            if (b.columns - column < Avx2::kColumns) {
                multiply_cut_tile(t, height, b.columns - column);
            } else {
                (column < b.wide_columns ? kWideKernels : kNarrowKernels)[height - 1](t);
            }
        }
    }
}

void multiply(float* c, int64_t c_stride, const Gemm& g, Simd simd) {
    // The slices of the shared axis decide the rounding, so they follow from its length alone.
    const int64_t slice = round_up(ceil_div(g.k, ceil_div(g.k, kMostDepth)), kLine);
    const auto depth_at = [&](int64_t k) { return std::min(slice, g.k - k); };
    const auto columns_at = [&](int64_t column) { return std::min(kBlockColumns, g.n - column); };
    const auto a_at = [&](int64_t k) { return k < g.k ? rows_of(g.a.from(0, k), g.m, depth_at(k)) : Rows{}; };
    const auto b_at = [&](int64_t k, int64_t column) {
        return k < g.k ? rows_of(g.b.from(k, column), depth_at(k), columns_at(column)) : Rows{};
    };
    // Rows that lie whole pages apart fall into the same few sets of the cache, and push each other out.
    const bool copies_a = g.a.transposed || (simd == Simd::Avx2 && g.a.stride % 512 == 0 && g.n > 4 * Avx2::kColumns);
    thread_local Scratch a_scratch, b_scratch;
    float* packed = b_scratch.get(slice * kBlockColumns);
    for (int64_t k = 0; k < g.k; k += slice) {
        const int64_t depth = depth_at(k);
        Rows a = a_at(k);
        if (copies_a) {
            const int64_t stride = (slice / kLine | 1) * kLine;  // an odd number of lines uses every set of the cache
            float* copy = a_scratch.get(g.m * stride);
            if (g.a.transposed) transpose(copy, stride, a);
            for (int64_t r = 0; r < g.m && !g.a.transposed; r++)
                std::copy_n(a.data + r * a.stride, depth, copy + r * stride);
            a = {copy, stride, g.m, depth};
        }
        for (int64_t column = 0; column < g.n; column += kBlockColumns) {
            const int64_t columns = columns_at(column);
            const bool last = column + columns == g.n;
            const Panels b{packed, depth, columns, simd == Simd::Avx512 ? columns - columns % Avx512::kColumns : 0};
            pack(b, g.b.from(k, column));
            multiply_block({a.data,
                            nullptr,
                            c + column,
                            a.stride,
                            c_stride,
                            depth,
                            g.adds || k > 0,
                            {},
                            Prefetcher(last && copies_a ? a_at(k + slice) : Rows{}),
                            Prefetcher(last ? b_at(k + slice, 0) : b_at(k, column + columns))},
                           g.m, b);
        }
    }
}

}  // namespace
}  // namespace own

bool own_gemm(float* c, int64_t c_stride, const Gemm& g, Simd simd) {
    if (simd == Simd::Portable) return false;
    own::multiply(c, c_stride, g, simd);
    return true;
}

}  // namespace llmc

#else

bool llmc::own_gemm(float* /*c*/, int64_t /*c_stride*/, const Gemm& /*g*/, Simd /*simd*/) { return false; }

#endif
