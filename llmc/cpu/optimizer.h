// How AdamW and Muon reach the optimizer's arrays, which may be FP32 or BF16.
#pragma once
#include "llmc/cpu/kernel.h"

namespace llmc {

// Up to kChunk elements of a range. Each method passes them to `update` as floats, and stores what it leaves.
struct OptimizerChunk {
    const OptimizerArrays& arrays;
    const ParameterRange& range;
    RoundingKey key;
    int64_t first, count = std::min(kChunk, range.count - first);

    // update(m, v, grads)
    template <class Update>
    void update_moments(Update update) const {
        alignas(64) float buffers[3][kChunk];
        const Array m = arrays.m.part(range.state_offset + first, count),
                    v = arrays.v.part(range.state_offset + first, count);
        float *wide_m = as_floats(m, buffers[0]), *wide_v = as_floats(v, buffers[1]);
        update(wide_m, wide_v, as_floats(arrays.grads.part(range.grad_offset + first, count), buffers[2]));
        store_stochastically(m, wide_m, key.with(RoundedBuffer::FirstMoment), range.first_index + first);
        store_stochastically(v, wide_v, key.with(RoundedBuffer::SecondMoment), range.first_index + first);
    }

    // update(weights), which are the master's if there is one.
    template <class Update>
    void update_weights(Update update) const {
        alignas(64) float buffer[kChunk];
        const Array weights = arrays.weights.part(range.offset + first, count);
        float* wide =
            as_floats(arrays.master ? arrays.master.part(range.state_offset + first, count) : weights, buffer);
        update(wide);
        store_stochastically(weights, wide, range.noise, range.first_index + first);
    }
};

}  // namespace llmc
