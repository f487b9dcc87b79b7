#include "llmc/base/convert.h"
#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

LLMC_VECTORIZED void update(float* __restrict weights, float* __restrict m, float* __restrict v,
                            const float* __restrict grads, int64_t count, float decay, OptimizerStep step) {
    for (int64_t i = 0; i < count; i++) weights[i] = adamw_element(weights[i], m[i], v[i], grads[i], decay, step);
}

}  // namespace

// FP32 weights are their own master.
void Ops::adamw(const OptimizerArrays& arrays, const std::vector<ParameterRange>& ranges, const OptimizerStep& step) {
    for (const ParameterRange& range : ranges) {
        parallel_ranges(range.count, kTaskElements, [&](int64_t begin, int64_t end) {
            const int64_t at = range.state_offset + begin, count = end - begin;
            update(floats(arrays.weights) + range.offset + begin, floats(arrays.m) + at, floats(arrays.v) + at,
                   floats(arrays.grads) + range.grad_offset + begin, count, range.decay ? step.weight_decay : 0, step);
        });
    }
}

void Ops::widen(const Array& master, const Array& weights) { convert(master, weights); }

}  // namespace llmc
