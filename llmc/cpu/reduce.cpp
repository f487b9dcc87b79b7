#include <numeric>
#include <vector>

#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

LLMC_VECTORIZED float sum_of_squares(const float* values, int64_t count) {
    return sum_of(count, [&](int64_t i) { return values[i] * values[i]; });
}

}  // namespace

LLMC_VECTORIZED void add_row(float* sum, const float* row, int64_t count) {
    for (int64_t i = 0; i < count; i++) sum[i] += row[i];
}

void add_to_gradient(const Grad<1>& total, int64_t first, const float* values, int64_t count) {
    if (total.begins) {
        std::copy_n(values, count, floats(total) + first);
    } else {
        add_row(floats(total) + first, values, count);
    }
}

void add_column_sums(const Grad<1>& total, In<2> values) {
    const int64_t rows = values.shape[0], width = values.shape[1];
    parallel_ranges(width, kTaskColumns, [&](int64_t begin, int64_t end) {
        float sum[kTaskColumns] = {};
        for (int64_t n = 0; n < rows; n++) add_row(sum, values.data + n * width + begin, end - begin);
        add_to_gradient(total, begin, sum, end - begin);
    });
}

void Ops::add_gradient(const Grad<1>& sum, const Array& values) {
    parallel_ranges(values.count, kTaskElements, [&](int64_t begin, int64_t end) {
        add_to_gradient(sum, begin, floats(values) + begin, end - begin);
    });
}

void Ops::add_sum(Span<double> total, Span<const float> values) {
    *total.data += std::accumulate(values.data, values.data + values.size(), 0.0);
}

void Ops::add_sum_of_squares(Span<double> total, const Array& values) {
    std::vector<float> partials(ceil_div(values.count, kTaskElements));
    parallel_ranges(values.count, kTaskElements, [&](int64_t begin, int64_t end) {
        partials[begin / kTaskElements] = sum_of_squares(floats(values) + begin, end - begin);
    });
    add_sum(total, {partials.data(), {int64_t(partials.size())}});
}

}  // namespace llmc
