#include "llmc/cpu/gemm.h"

#include "llmc/base/convert.h"

namespace llmc {
namespace {

// The matrix in FP32: itself, or a copy in `scratch`.
Matrix widened(const Matrix& matrix, int64_t rows, int64_t columns, Scratch& scratch) {
    if (matrix.values.dtype == DType::FP32) return matrix;
    if (matrix.transposed) std::swap(rows, columns);
    // A stride of many whole kilobytes would send every row to the same few sets of the cache.
    const int64_t stride = columns % 256 == 0 ? columns + 16 : columns;
    float* copy = scratch.get(rows * stride);
    const auto row = [&](int64_t r) { return matrix.values.part(r * matrix.stride, columns); };
    for (int64_t r = 0; r < rows; r++) {
        // The rows are too short and too far apart for the processor to fetch them ahead by itself.
        const Array ahead = row(std::min(r + 4, rows - 1));
        for (int64_t at = 0; at < int64_t(ahead.bytes()); at += 64) __builtin_prefetch(ahead.data + at);
        convert(array_of(copy + r * stride, columns), row(r));
    }
    return {copy, stride, matrix.transposed};
}

struct Tile {
    int64_t rows, columns;
};

// The libraries repack both factors for each tile, so large tiles are cheapest. Eight or more keep the threads busy.
Tile library_tile(int64_t m, int64_t n) {
    constexpr int64_t kLargest = 768, kSmallest = 96, kFewestTiles = 8;
    int64_t down = ceil_div(m, kLargest), across = ceil_div(n, kLargest);
    while (down * across < kFewestTiles && std::max(m / down, n / across) >= 2 * kSmallest) {
        (m / down > n / across ? down : across) *= 2;
    }
    return {round_up(ceil_div(m, down), 16), round_up(ceil_div(n, across), 64)};
}

// Our own sums are the same in any tile, so these may follow the threads. This takes the cut that should end soonest.
Tile own_tile(const Gemm& g) {
    constexpr int64_t kMostRows = 1024, kMostColumns = 768;
    // What it costs to pack a column of b and to read a row of a, counted in the sums that take as long.
    const int64_t column_cost = 8, row_cost = g.a.transposed ? 8 : 4, threads = thread_count();
    const int64_t least_down = ceil_div(g.m, kMostRows), least_across = ceil_div(g.n, kMostColumns);
    Tile best{};
    int64_t least = INT64_MAX;
    for (int64_t down = least_down; down < least_down + 2 * threads; down++) {
        for (int64_t across = least_across; across < least_across + 2 * threads; across++) {
            const Tile tile{round_up(ceil_div(g.m, down), 6), round_up(ceil_div(g.n, across), 64)};
            const int64_t rows = std::min(tile.rows, g.m), columns = std::min(tile.columns, g.n);
            const int64_t turns = ceil_div(ceil_div(g.m, rows) * ceil_div(g.n, columns), threads);
            // Cores differ in speed, so some wait for the last one during a part of a turn.
            const int64_t cost = (8 * turns + 1) * (rows * columns + column_cost * columns + row_cost * rows);
            if (cost < least) least = cost, best = tile;
        }
    }
    return best;
}

}  // namespace

void gemm(float* c, int64_t c_stride, const Gemm& g) {
    const OneThread one_thread;  // a library that split the product would sum in an order that follows the threads
    const DType dtype = g.a.values.dtype;
    const bool alike = dtype == g.b.values.dtype;
    if (alike && dtype == DType::FP32) {
        if (!own_gemm(c, c_stride, g)) openblas_gemm(c, c_stride, g);
        return;
    }
    if (alike && onednn_gemm(c, c_stride, g)) return;

    // Without BF16 instructions, widen the factors, a slice of the shared axis at a time.
    constexpr int64_t kDepth = 256;
    thread_local Scratch a, b;
    for (int64_t first = 0; first < g.k; first += kDepth) {
        const int64_t k = std::min(kDepth, g.k - first);
        gemm(c, c_stride,
             {widened(g.a.from(0, first), g.m, k, a), widened(g.b.from(first, 0), k, g.n, b), g.m, g.n, k,
              g.adds || first > 0});
    }
}

void parallel_gemm(const Array& c, const Gemm& g, const FinishRow& finish) {
    const bool is_own = widest_simd() != Simd::Portable && (g.a.values.dtype == DType::FP32 || !onednn_is_fast());
    const Tile tile = is_own ? own_tile(g) : library_tile(g.m, g.n);
    const int64_t across = ceil_div(g.n, tile.columns);
    const bool in_place = c.dtype == DType::FP32;
    parallel_for(ceil_div(g.m, tile.rows) * across, [&](int64_t index) {
        const int64_t row = index / across * tile.rows, column = index % across * tile.columns;
        const int64_t m = std::min(tile.rows, g.m - row), n = std::min(tile.columns, g.n - column);
        const int64_t offset = row * g.n + column, stride = in_place ? g.n : n + 16;
        thread_local Scratch scratch;
        float* sums = in_place ? reinterpret_cast<float*>(c.at(offset)) : scratch.get(m * stride);
        gemm(sums, stride, {g.a.from(row, 0), g.b.from(0, column), m, n, g.k, g.adds});
        for (int64_t r = 0; r < m; r++) finish(sums + r * stride, offset + r * g.n, column, n);
    });
}

}  // namespace llmc
