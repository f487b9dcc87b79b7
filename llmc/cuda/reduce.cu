// Sums over many blocks. Each writes partial sums and a second kernel adds those in a fixed order;
// atomics would add in whatever order the blocks finish.
#include <algorithm>

#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

// A thread sums one pack of columns over the rows that lie `stride` elements apart.
__global__ void column_stripes_kernel(float* partials, const floatX* values, int64_t count, int64_t stride) {
    const int64_t index = thread_in_grid() * kPack;
    if (index >= stride) return;
    Pack sum{};
    for_each_pack<8>(
        index, count, stride, [&](int64_t /*at*/, const Pack& pack) { sum += pack; }, values);
    store(partials + index, sum);
}

// A warp sums one pack of columns of one total.
__global__ void add_partial_rows_kernel(GradSink sink, GradSink second, GradSink third, const float* partials,
                                        int64_t rows, int64_t width) {
    const int64_t total = block_in_grid() * kPack / width, column = block_in_grid() * kPack % width;
    if (total == 1) sink = second;
    if (total == 2) sink = third;
    if (sink.is_absent()) return;
    Pack sum{};
    for_each_pack<4>(
        thread_in_block() * width, rows * width, kWarp * width, [&](int64_t /*at*/, const Pack& pack) { sum += pack; },
        partials + total * rows * width + column);
    sum = warp_sum(sum);
    if (thread_in_block() == 0) sink.add(column, sum);
}

template <class T>
__global__ void add_to_gradient_kernel(GradSink sum, const T* values, int64_t count) {
    const int64_t index = thread_in_grid() * kPack;
    if (index < count) sum.add(index, load(values + index));
}

template <class T>
__global__ void sum_of_squares_kernel(float* partials, const T* values, int64_t count) {
    Pack sums{};
    const auto add = [&](int64_t /*at*/, const Pack& pack) {
        for (int i = 0; i < kPack; i++) sums[i] += pack[i] * pack[i];
    };
    for_each_pack<4>(thread_in_grid() * kPack, count, blocks_in_grid() * kThreads * kPack, add, values);
    float sum = 0;
    for (int i = 0; i < kPack; i++) sum += sums[i];
    sum = block_reduce<Sum>(sum);
    if (thread_in_block() == 0) partials[block_in_grid()] = sum;
}

// One block.
__global__ void add_sum_kernel(double* total, const float* values, int64_t count) {
    double sum = 0;
#pragma unroll 8
    for (int64_t i = thread_in_block(); i < count; i += kThreads) sum += values[i];
    sum = block_reduce<Sum>(sum);
    if (thread_in_block() == 0) *total += sum;
}

}  // namespace

void add_partial_rows(const Ops::State& s, std::initializer_list<Grad<1>> totals, const float* partials, int64_t rows) {
    if (!totals.begin()->data) return;
    GradSink sinks[3];
    std::transform(totals.begin(), totals.end(), sinks, [](const Grad<1>& total) { return GradSink(total); });
    const int64_t width = totals.begin()->shape[0];
    launch(s.stream, add_partial_rows_kernel, {int64_t(totals.size()) * width / kPack, kWarp}, sinks[0], sinks[1],
           sinks[2], partials, rows, width);
}

void Ops::add_bias_gradient(const Grad<1>& dbias, OperandOut dy) {
    State& s = *state_;
    float* partials = s.scratch<float>();
    if (dy.amax) return add_partial_rows(s, {dbias}, partials, s.fp8.write_gradient(dy, {}, partials));
    if (!dbias.data) return;
    const int64_t stripes = s.stripes(dy), stride = stripes * dy.shape[1];
    launch(s.stream, column_stripes_kernel, grid_for(stride / kPack), partials, dy.data, dy.size(), stride);
    add_partial_rows(s, {dbias}, partials, stripes);
}

void add_to_gradient(cudaStream_t stream, GradSink sum, const Array& values) {
    with_type(values.dtype, [&](auto value) {
        using T = decltype(value);
        launch(stream, add_to_gradient_kernel<T>, grid_for(values.count / kPack), sum, elements<T>(values),
               values.count);
    });
}

void Ops::add_gradient(const Grad<1>& sum, const Array& values) {
    add_to_gradient(state_->stream, GradSink(sum), values);
}

void Ops::add_sum(Span<double> total, Span<const float> values) {
    launch(state_->stream, add_sum_kernel, {1}, total.data, values.data, values.size());
}

void Ops::add_sum_of_squares(Span<double> total, const Array& values) {
    const Grid grid{state_->multiprocessors * kThreadsPerMultiprocessor / kThreads};
    auto* partials = state_->scratch<float>();
    with_type(values.dtype, [&](auto value) {
        using T = decltype(value);
        launch(state_->stream, sum_of_squares_kernel<T>, grid, partials, elements<T>(values), values.count);
    });
    add_sum(total, {partials, {grid.blocks}});
}

}  // namespace llmc
