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
