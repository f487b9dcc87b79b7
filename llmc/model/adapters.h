// LoRA. Beside each matrix W of the blocks lies a pair (A, B) of rank R, and the layer computes x (W + alpha/R B A)^T.
//
// The pairs are a model of their own to the rest of the library: a shape with the settings "lora" and "alpha", and a
// table that has only them. So gradients, the optimizer, the ranks' shards and checkpoints know nothing of W.
#pragma once
#include "llmc/params/layout.h"
#include "llmc/params/transfer.h"

namespace llmc {

inline int64_t adapter_rank(const ModelShape& shape) { return int64_t(shape.setting("lora")); }
ModelShape with_adapters(ModelShape base, int64_t rank, double alpha);
ModelShape without_adapters(ModelShape shape);

// The table of the adapters that `shape` asks for, on `base`. The rank is padded with zeros to a multiple of 8.
ParameterLayout adapter_layout(const ModelShape& shape, const ParameterLayout& base);

// As in PEFT, A is uniform within 1 / sqrt(inputs) of 0, and B is 0, so training starts from the base model.
DeviceBuffer draw_adapters(Device& device, const ParameterLayout& layout, uint32_t seed, DType dtype);

// What a Pass needs to find them.
struct Adapters {
    Adapters(const ParameterLayout& layout, const ParameterLayout& base, const Array& weights = {});

    const ParameterLayout& layout;
    Array weights;
    float scale;
    std::vector<int64_t> rows;  // for each row of the base's table, that of its A, which its B follows; or -1
};

}  // namespace llmc
