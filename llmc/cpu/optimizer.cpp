#include "llmc/base/convert.h"
#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

LLMC_VECTORIZED void update(float* __restrict weights, float* __restrict m, float* __restrict v,
                            const float* __restrict grads, int64_t count, float decay, AdamWStep step) {
    for (int64_t i = 0; i < count; i++) weights[i] = adamw_element(weights[i], m[i], v[i], grads[i], decay, step);
}

}  // namespace

void Ops::adamw(const AdamWArrays& arrays, const std::vector<ParameterRange>& ranges, const AdamWStep& step) {
    float* exact = floats(arrays.master ? arrays.master : arrays.weights);
    for (const ParameterRange& range : ranges) {
        parallel_ranges(range.count, kTaskElements, [&](int64_t begin, int64_t end) {
            const int64_t at = range.offset + begin, count = end - begin;
            update(exact + at, floats(arrays.m) + at, floats(arrays.v) + at, floats(arrays.grads) + at, count,
                   range.decay ? step.weight_decay : 0, step);
            if (arrays.master) std::copy_n(exact + at, count, floats(arrays.weights) + at);
        });
    }
}

void Ops::widen(const Array& master, const Array& weights) { convert(master, weights); }

}  // namespace llmc
