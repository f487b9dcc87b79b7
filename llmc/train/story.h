// What a program such as train_gpt2.cu hands to the commands: its kind of Network, and how that is built and trained.
#pragma once
#include "llmc/model/network.h"
#include "llmc/params/stored.h"

namespace llmc {

class Replica;
class Session;

template <class Model>
std::unique_ptr<Network> network_of(const ModelShape& shape) {
    return std::make_unique<Model>(shape);
}

struct Story {
    const char* program;
    NamedShapes sizes;  // their families are those that it can compute
    std::unique_ptr<Network> (*network)(const ModelShape&);
    const char* variant;   // empty in the model as it is published
    uint32_t fingerprint;  // of that model

    DeviceBuffer (*draw)(Comm&, const ParameterLayout&, uint32_t seed, DType, const TransferSettings&);
    DeviceBuffer (*load)(Comm&, const Sharding&, const StoredArray&, DType, const TransferSettings&, const char* what,
                         bool sharded);
    void (*train)(Replica&, Session&);

    // Throws OtherModel for a shape of another family or variant.
    ParameterLayout layout(const ModelShape& shape) const;
    LayoutOf layouts() const {
        return [this](const ModelShape& shape) { return layout(shape); };
    }

    // Fails if the model has been changed, and still goes by the published one's name.
    void require_honest_name() const;
};

}  // namespace llmc
