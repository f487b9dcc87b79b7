// All that the library knows of a model. A story, such as train_gpt2.cu, derives one class from Network.
#pragma once
#include "llmc/model/head.h"
#include "llmc/model/stream.h"

namespace llmc {

class Network {
public:
    explicit Network(ModelShape shape) : shape(std::move(shape)) {}
    virtual ~Network() = default;

    // From the pass's tokens to the output layer.
    virtual Head forward(Pass& pass) = 0;

    // From `d`, the gradient of the output layer's input, to those of all the other parameters.
    virtual void backward(Pass& pass, Gradient d) = 0;

    const ParameterLayout& layout() {
        if (!layout_) layout_.emplace(shape, table_);
        return *layout_;
    }

    const ModelShape shape;

    // For Pass::rope: the angle, for each position, by which each pair of a head's elements turns.
    std::vector<float> frequencies;

protected:
    // Adds a row to the table of parameters.
    Parameter add(const TensorSpec& row) {
        table_.push_back(row);
        return {int64_t(table_.size()) - 1};
    }

private:
    std::vector<TensorSpec> table_;
    std::optional<ParameterLayout> layout_;
};

// The memory that the passes of a run of this shape share, found by going through them without computing anything.
// That also finds mismatched shapes, and a backward pass that does not mirror the forward one.
int64_t activation_bytes(Network& network, const RunShape& shape, bool drops, const Adapters* adapters = nullptr);

// A checksum of what the network computes: its table, its forward pass op by op, and the activation function.
uint32_t fingerprint(Network& network);

}  // namespace llmc
