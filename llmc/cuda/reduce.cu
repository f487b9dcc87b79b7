// Sums over many blocks. Each writes partial sums and a second kernel adds those in a fixed order;
// atomics would add in whatever order the blocks finish.
#include <algorithm>

#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

constexpr int64_t kThreadsPerMultiprocessor = 1024;
constexpr int64_t kFewestRowsPerStripe = 8;  // below that, the partial sums outweigh the input

// A thread sums one pack of columns over every `stripes`-th row.
__global__ void column_stripes_kernel(float* partials, const floatX* values, int64_t rows, int64_t width,
                                      int64_t stripes) {
    const int64_t index = thread_in_grid() * kPack;
    if (index >= stripes * width) return;
    Pack sum{};
#pragma unroll 4
    for (int64_t at = index; at < rows * width; at += stripes * width) sum += load(values + at);
    store(partials + index, sum);
}

// A warp sums one pack of columns.
__global__ void add_partial_rows_kernel(GradSink total, const float* partials, int64_t rows, int64_t width) {
    const int64_t column = block_in_grid() * kPack;
    Pack sum{};
#pragma unroll 4
    for (int64_t row = thread_in_block(); row < rows; row += kWarp) sum += load(partials + row * width + column);
    sum = warp_sum(sum);
    if (thread_in_block() == 0) total.add(column, sum);
}

template <class T>
__global__ void sum_of_squares_kernel(float* partials, const T* values, int64_t count) {
    Pack sums{};
#pragma unroll 4
    for (int64_t at = thread_in_grid() * kPack; at < count; at += blocks_in_grid() * kThreads * kPack) {
        const Pack pack = load(values + at);
        for (int i = 0; i < kPack; i++) sums[i] += pack[i] * pack[i];
    }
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

void add_partial_rows(const Ops::State& s, const Grad<1>& total, const float* partials, int64_t rows) {
    const int64_t width = total.shape[0];
    launch(s.stream, add_partial_rows_kernel, {width / kPack, kWarp}, GradSink(total), partials, rows, width);
}

void add_column_sums(const Ops::State& s, const Grad<1>& total, In<2> values) {
    const int64_t rows = values.shape[0], width = values.shape[1];
    const int64_t to_fill_gpu = s.multiprocessors * kThreadsPerMultiprocessor / (width / kPack);
    const int64_t stripes = s.partial_rows(std::min(to_fill_gpu, rows / kFewestRowsPerStripe), width);
    launch(s.stream, column_stripes_kernel, grid_for(stripes * width / kPack), s.scratch<float>(), values.data, rows,
           width, stripes);
    add_partial_rows(s, total, s.scratch<float>(), stripes);
}

void Ops::add_sum(Span<double> total, Span<const float> values) {
    launch(state_->stream, add_sum_kernel, {1}, total.data, values.data, values.size());
}

void Ops::add_sum_of_squares(Span<double> total, const Array& values) {
    const Grid grid{state_->multiprocessors * kThreadsPerMultiprocessor / kThreads};
    auto* partials = state_->scratch<float>();
    if (values.dtype == DType::FP32) {
        launch(state_->stream, sum_of_squares_kernel<float>, grid, partials,
               reinterpret_cast<const float*>(values.data), values.count);
    } else {
        launch(state_->stream, sum_of_squares_kernel<bf16>, grid, partials, reinterpret_cast<const bf16*>(values.data),
               values.count);
    }
    add_sum(total, {partials, {grid.blocks}});
}

}  // namespace llmc
