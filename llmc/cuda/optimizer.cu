// AdamW on every parameter in one launch.
#include <vector>

#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

constexpr int64_t kBlockElements = int64_t{4} * kThreads * kPack;

// A range, and the first of the blocks that cover it.
struct RangeBlocks {
    ParameterRange range;
    int64_t first_block;
};

__device__ __forceinline__ RangeBlocks find_range(const RangeBlocks* ranges, int count) {
    int low = 0;
    for (int high = count - 1; low < high;) {
        const int middle = (low + high + 1) / 2;
        if (ranges[middle].first_block <= block_in_grid()) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return ranges[low];
}

template <class State>
__global__ void adamw_kernel(floatX* weights, float* master, State* m, State* v, const State* grads,
                             const RangeBlocks* ranges, int range_count, OptimizerStep step) {
    const RangeBlocks mine = find_range(ranges, range_count);
    const float decay = mine.range.decay ? step.weight_decay : 0;
    const int64_t begin = (block_in_grid() - mine.first_block) * kBlockElements;
    for (int64_t j = begin + int64_t{thread_in_block()} * kPack; j < begin + kBlockElements && j < mine.range.count;
         j += int64_t{kThreads} * kPack) {
        const int64_t at = mine.range.state_offset + j, index = mine.range.first_index + j;
        floatX* weight = weights + mine.range.offset + j;
        const Pack g = load(grads + mine.range.grad_offset + j);
        Pack w = master ? load(master + at) : load(weight), first = load(m + at), second = load(v + at);
        for (int i = 0; i < kPack; i++) w[i] = adamw_element(w[i], first[i], second[i], g[i], decay, step);
        if (master) store(master + at, w);
        store_stochastically(weight, w, mine.range.noise, index);
        store_stochastically(m + at, first, step.key.with(RoundedBuffer::FirstMoment), index);
        store_stochastically(v + at, second, step.key.with(RoundedBuffer::SecondMoment), index);
    }
}

__global__ void widen_kernel(float* master, const floatX* weights, int64_t count) {
    const int64_t index = thread_in_grid() * kPack;
    if (index < count) store(master + index, load(weights + index));
}

}  // namespace

void Ops::adamw(const OptimizerArrays& arrays, const std::vector<ParameterRange>& ranges, const OptimizerStep& step) {
    state_->fp8.forget_weights();
    if (ranges.empty()) return;
    std::vector<RangeBlocks> table;
    int64_t blocks = 0;
    for (const ParameterRange& range : ranges) {
        table.push_back({range, blocks});
        blocks += ceil_div(range.count, kBlockElements);
    }
    auto* on_device = state_->scratch<RangeBlocks>();
    state_->device.upload(on_device, table.data(), int64_t(table.size() * sizeof(RangeBlocks)));
    with_type(arrays.m.dtype, [&](auto state) {
        using T = decltype(state);
        launch(state_->stream, adamw_kernel<T>, {blocks}, elements<floatX>(arrays.weights),
               elements<float>(arrays.master), elements<T>(arrays.m), elements<T>(arrays.v), elements<T>(arrays.grads),
               on_device, int(table.size()), step);
    });
}

void Ops::widen(const Array& master, const Array& weights) {
    launch(state_->stream, widen_kernel, grid_for(weights.count / kPack), elements<float>(master),
           elements<floatX>(weights), weights.count);
}

}  // namespace llmc
