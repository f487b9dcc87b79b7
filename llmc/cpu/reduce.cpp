#include <numeric>
#include <vector>

#include "llmc/base/convert.h"
#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

LLMC_VECTORIZED float sum_of_squares(const float* values, int64_t count) {
    return sum_of(count, [&](int64_t i) { return values[i] * values[i]; });
}

}  // namespace

void add_over_rows(std::initializer_list<Grad<1>> totals, std::array<int64_t, 2> rows_and_width,
                   const std::function<void(float* sums, int64_t n)>& add) {
    constexpr int64_t kMostStripes = 64, kFewestRows = 32;
    const int64_t rows = rows_and_width[0], width = rows_and_width[1], size = width * int64_t(totals.size());
    const int64_t stripe = std::max(ceil_div(rows, kMostStripes), kFewestRows);
    thread_local Scratch scratch;
    float* sums = scratch.get(ceil_div(rows, stripe) * size);
    parallel_ranges(rows, stripe, [&](int64_t begin, int64_t end) {
        float* partial = sums + begin / stripe * size;
        std::fill_n(partial, size, 0.F);
        for (int64_t n = begin; n < end; n++) add(partial, n);
    });
    for (int64_t i = 1; i * stripe < rows; i++) add_array(sums, array_of(sums + i * size, size));
    for (const Grad<1>& total : totals) {
        if (total.data) add_to_gradient(total, 0, sums, width);
        sums += width;
    }
}

void Ops::add_bias_gradient(const Grad<1>& dbias, OperandOut dy) {
    const int64_t width = dy.shape[1];
    if (dbias.data)
        add_over_rows({dbias}, dy.shape, [&](float* sums, int64_t n) { add_row(sums, dy.data + n * width, width); });
}

void Ops::add_gradient(const Grad<1>& sum, const Array& values) {
    parallel_ranges(values.count, kTaskElements, [&](int64_t begin, int64_t end) {
        float copy[kTaskElements];
        convert(array_of(copy, end - begin), values.part({begin, end}));
        add_to_gradient(sum, begin, copy, end - begin);
    });
}

void Ops::add_sum(Span<double> total, Span<const float> values) {
    *total.data += std::accumulate(values.data, values.data + values.size(), 0.0);
}

void Ops::add_sum_of_squares(Span<double> total, const Array& values) {
    std::vector<float> partials(ceil_div(values.count, kTaskElements));
    parallel_ranges(values.count, kTaskElements, [&](int64_t begin, int64_t end) {
        float buffer[kTaskElements];
        partials[begin / kTaskElements] = sum_of_squares(as_floats(values.part({begin, end}), buffer), end - begin);
    });
    add_sum(total, {partials.data(), {int64_t(partials.size())}});
}

}  // namespace llmc
