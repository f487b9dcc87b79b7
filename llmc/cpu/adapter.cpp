// LoRA's products are thin, so memory bounds them. A task takes a few rows through both while they are in its cache.
#include "llmc/cpu/gemm.h"

namespace llmc {
namespace {

constexpr int64_t kTaskRows = 64, kTaskColumns = 256;

// to = scale times the product.
void store_product(floatX* to, int64_t stride, const Gemm& g, float scale) {
    thread_local Scratch scratch;
    float* sums = scratch.get(g.m * g.n);
    gemm(sums, g.n, g);
    for (int64_t i = 0; i < g.m * g.n; i++) sums[i] *= scale;
    for (int64_t r = 0; r < g.m; r++) store_row(to + r * stride, sums + r * g.n, g.n);
}

void add_product(floatX* to, int64_t stride, Gemm g) {
    g.adds = kPrecision == DType::FP32;
    if (g.adds) return gemm(reinterpret_cast<float*>(to), stride, g);
    thread_local Scratch scratch;
    float* sums = scratch.get(g.m * g.n);
    gemm(sums, g.n, g);
    for (int64_t r = 0; r < g.m; r++) {
        add_row(sums + r * g.n, to + r * stride, g.n);
        store_row(to + r * stride, sums + r * g.n, g.n);
    }
}

// A block of a gradient, and the product that is added to it.
struct GradientTile {
    const Grad<2>* total;
    int64_t row, column;
    Gemm product;
};

}  // namespace

void Ops::adapt(Out<2> y, Out<2> u, In<2> x, const Adapter& adapter) {
    const int64_t I = x.shape[1], O = y.shape[1], U = u.shape[1], R = adapter.b.shape[1];
    parallel_ranges(x.shape[0], kTaskRows, [&](int64_t n, int64_t end) {
        store_product(u.data + n * U, U, {{x.data + n * I, I}, {adapter.a.data, I, true}, end - n, U, I},
                      adapter.scale);
        adapter.for_each_part([&](int64_t r, int64_t o, int64_t outputs) {
            add_product(y.data + n * O + o, O,
                        {{u.data + n * U + r, U}, {adapter.b.data + o * R, R, true}, end - n, outputs, R});
        });
    });
}

void Ops::adapt_backward(Out<2> dx, Out<2> du, const Grad<2>& da, const Grad<2>& db, In<2> dy, In<2> u, In<2> x,
                         const Adapter& adapter) {
    const int64_t N = x.shape[0], I = x.shape[1], O = dy.shape[1], U = u.shape[1], R = adapter.b.shape[1];
    parallel_ranges(N, kTaskRows, [&](int64_t n, int64_t end) {
        adapter.for_each_part([&](int64_t r, int64_t o, int64_t outputs) {
            store_product(du.data + n * U + r, U,
                          {{dy.data + n * O + o, O}, {adapter.b.data + o * R, R}, end - n, R, outputs}, adapter.scale);
        });
        add_product(dx.data + n * I, I, {{du.data + n * U, U}, {adapter.a.data, I}, end - n, I, U});
    });

    std::vector<GradientTile> tiles;
    for (int64_t i = 0; i < I; i += kTaskColumns)
        tiles.push_back({&da, 0, i, {{du.data, U, true}, {x.data + i, I}, U, std::min(kTaskColumns, I - i), N}});
    adapter.for_each_part([&](int64_t r, int64_t first, int64_t outputs) {
        for (int64_t o = first; o < first + outputs; o += kTaskColumns)
            tiles.push_back(
                {&db,
                 o,
                 0,
                 {{dy.data + o, O, true}, {u.data + r, U}, std::min(kTaskColumns, first + outputs - o), R, N}});
    });
    parallel_for(int64_t(tiles.size()), [&](int64_t i) {
        const auto& [total, row, column, g] = tiles[i];
        thread_local Scratch scratch;
        float* sums = scratch.get(g.m * g.n);
        gemm(sums, g.n, g);
        for (int64_t r = 0; r < g.m; r++)
            add_to_gradient(*total, (row + r) * total->shape[1] + column, sums + r * g.n, g.n);
    });
}

}  // namespace llmc
