// What a program such as train_gpt2.cu hands to the commands: its kind of Network, and how that is built and trained.
#pragma once
#include "llmc/hub/model_config.h"
#include "llmc/model/network.h"
#include "llmc/params/stored.h"

namespace llmc {

class Replica;
class Session;

template <class Model>
std::unique_ptr<Network> network_of(const ModelShape& shape) {
    return std::make_unique<Model>(shape);
}

// The library's own ways to get the weights and to train.
DeviceBuffer draw_weights(Comm& comm, const ParameterLayout& layout, uint32_t seed, DType dtype,
                          const TransferSettings& transfer);
DeviceBuffer load_array(Comm& comm, const Sharding& sharding, const StoredArray& stored, DType dtype,
                        const TransferSettings& transfer, const char* what, bool sharded);
void train_to_the_end(Replica& replica, Session& session);

struct Story {
    const char* program;
    Shapes sizes;  // their families are those that it can compute
    std::unique_ptr<Network> (*network)(const ModelShape&);
    const char* variant;   // empty in the model as it is published
    uint32_t fingerprint;  // of that model

    ModelShape (*from_config)(const ModelConfig&) = nullptr;  // without it, -e takes no Hugging Face folder
    decltype(&draw_weights) draw = draw_weights;
    decltype(&load_array) load = load_array;
    decltype(&train_to_the_end) train = train_to_the_end;

    // Throws OtherModel for a shape of another family or variant.
    ParameterLayout layout(const ModelShape& shape) const;
    LayoutOf layouts() const {
        return [this](const ModelShape& shape) { return layout(shape); };
    }

    // Fails if the model has been changed, and still goes by the published one's name.
    void require_honest_name() const;
};

}  // namespace llmc
