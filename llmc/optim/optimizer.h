// Owns the gradients, the moments and the master weights, and applies AdamW or Muon to this rank's part of them.
// With --offload they lie in host memory, and the same kernels update them one part at a time.
#pragma once
#include "llmc/optim/gradients.h"

namespace llmc {

// What training changes. A fresh model comes with its weights alone.
struct ModelState {
    DeviceBuffer weights, master, m, v;
    std::unique_ptr<HostState> offloaded{};  // in place of master, m and v
    DeviceBuffer frozen{};                   // the base model, if the weights are adapters
};

class Optimizer {
public:
    // Takes over the state's master and moments, and makes those that it lacks. The weights stay the model's.
    Optimizer(Comm& comm, Ops& ops, const Sharding& sharding, StateFormat format, const Array& weights,
              ModelState& state);

    Gradients& gradients() { return gradients_; }
    const OptimizerArrays& arrays() const { return arrays_; }  // the offloaded ones are host memory

    // Under ZeRO a rank updates its own shards only, and then gathers the others' weights.
    void step(const OptimizerStep& settings);

    static int64_t muon_workspace_elements(const ParameterLayout& layout);
    static int64_t ring_slot_bytes(const Sharding& sharding, StateFormat format);

private:
    using Update = std::function<void(const OptimizerArrays&, const std::vector<ParameterRange>&)>;

    void group_parameters();
    void with_state_of(const std::vector<ParameterRange>& ranges, const Update& update);

    Comm& comm_;
    Ops& ops_;
    const Sharding& sharding_;
    DeviceBuffer master_, m_, v_;
    std::unique_ptr<HostState> host_;
    std::unique_ptr<OffloadRing> ring_;  // it ends first, and waits for its copies to host_
    size_t turn_ = 0;
    Gradients gradients_;
    OptimizerArrays arrays_;
    std::vector<std::vector<ParameterRange>> adamw_batches_{1};  // just one, unless each must fit a slot of the ring
    std::vector<MatrixBatch> muon_batches_;
};

}  // namespace llmc
