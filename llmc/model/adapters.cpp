#include "llmc/model/adapters.h"

#include <cmath>

#include "llmc/random/mt19937.h"

namespace llmc {

ModelShape with_adapters(ModelShape base, int64_t rank, double alpha) {
    base.settings.insert({{"lora", double(rank)}, {"alpha", alpha}});
    return base;
}

ModelShape without_adapters(ModelShape shape) {
    for (const char* key : {"lora", "alpha"}) shape.settings.erase(key);
    return shape;
}

ParameterLayout adapter_layout(const ModelShape& shape, const ParameterLayout& base) {
    const int64_t R = round_up(adapter_rank(shape), 8);
    std::vector<TensorSpec> table;
    for (size_t row = 0; row < base.tensors().size(); row++) {
        const ParameterTensor& matrix = base.tensor_of_row(int64_t(row));
        if (!matrix.is_layer_matrix()) continue;
        const std::string layer = matrix.spec.name.substr(0, matrix.spec.name.rfind(".weight"));
        Parts ranks{};
        for (size_t p = 0; p < ranks.size(); p++) ranks[p] = matrix.spec.parts[p] > 0 ? R : 0;
        table.push_back({layer + ".lora_A.weight",
                         {std::max(R, ranks[0] + ranks[1] + ranks[2]), matrix.columns},
                         {},
                         true,
                         0,
                         ranks});
        table.push_back({layer + ".lora_B.weight", {matrix.rows, R}, {}, true, 0, matrix.spec.parts});
    }
    return {shape, table};
}

// The padding stays 0 in both: each one's gradient is a multiple of the other.
DeviceBuffer draw_adapters(Device& device, const ParameterLayout& layout, uint32_t seed, DType dtype) {
    Upload upload(device, layout, dtype, {Staging::Stream}, "drawing the adapters", RangeSet(layout.all()),
                  RangeSet(layout.all()));
    const int64_t rank = adapter_rank(layout.shape());
    Mt19937 rng(seed);
    for (size_t row = 0; row < layout.tensors().size(); row++) {
        const ParameterTensor& tensor = layout.tensors()[row];
        const float bound = 1 / sqrtf(float(tensor.columns));
        int64_t at = 0;
        upload.generate(tensor.values, [&](Span<float> out) {
            for (int64_t i = 0; i < out.size(); i++, at++) {
                const bool is_random = row % 2 == 0 && at / tensor.columns % round_up(rank, 8) < rank;
                out.data[i] = is_random ? bound * (float(rng.next() >> 8) * 0x1p-23F - 1) : 0;
            }
        });
    }
    upload.pin();
    return upload.take_array();
}

Adapters::Adapters(const ParameterLayout& layout, const ParameterLayout& base, const Array& weights)
    : layout(layout), weights(weights), scale(float(layout.shape().setting("alpha") / layout.shape().setting("lora"))) {
    for (int64_t row = 0, pairs = 0; row < int64_t(base.tensors().size()); row++)
        rows.push_back(base.tensor_of_row(row).is_layer_matrix() ? 2 * pairs++ : -1);
}

}  // namespace llmc
