#include "llmc/optim/optimizer.h"

#include <utility>

#include "llmc/formulas.h"

namespace llmc {
namespace {

// Muon takes as many layers' matrices at a time as keep its workspace near 512 MiB in BF16.
int64_t muon_batch_size(const MatrixBatch& batch, const ParameterLayout& layout) {
    return std::clamp<int64_t>((int64_t{1} << 28) / batch.workspace_elements(), 1, layout.shape().layers);
}

// The most parameters that are updated in one slot of the ring. Muon's batches stay as they are without offloading,
// because the matrix library may sum in another order for another batch size.
int64_t slot_elements(const Sharding& sharding) {
    constexpr int64_t kFastCopyElements = 1 << 24, kFewestParts = 8;
    int64_t most = std::min(kFastCopyElements, sharding.most_state_elements() / kFewestParts + 1);
    for (const ParameterTensor& tensor : sharding.layout().tensors()) {
        if (!sharding.whole_matrices() || !tensor.is_layer_matrix()) continue;
        const int64_t matrices = muon_batch_size({tensor.rows, tensor.columns, {}}, sharding.layout());
        most = std::max(most, matrices * tensor.values.size());
    }
    return round_up(most, Arena::kAlignment);
}

std::unique_ptr<HostState> host_state(Device& device, const Sharding& sharding, StateFormat format, ModelState& state) {
    if (format.offload == Offload::None) return nullptr;
    if (!state.offloaded) state.offloaded = std::make_unique<HostState>(device, sharding, format);
    state.offloaded->pin();
    return std::move(state.offloaded);
}

// Someone who changes one of the two formulas and not the other would otherwise train on wrong gradients.
void require_slope_of_activation() {
    const auto sigmoid = [](float x) { return 1 / (1 + expf(-x)); };
    for (const float x : {-3.1F, -1.3F, -0.4F, 0.3F, 1.1F, 2.7F}) {
        const float slope = (activation(x + 0.01F, sigmoid) - activation(x - 0.01F, sigmoid)) / 0.02F;
        if (std::abs(activation_slope(x, sigmoid) - slope) <= 1e-3 * (1 + std::abs(slope))) continue;
        fail(
            "activation_slope({:g}) is {:.4f}, but activation() has the slope {:.4f} there; change both in "
            "llmc/formulas.h",
            x, activation_slope(x, sigmoid), slope);
    }
}

}  // namespace

Optimizer::Optimizer(Comm& comm, Ops& ops, const Sharding& sharding, StateFormat format, const Array& weights,
                     ModelState& state)
    : comm_(comm),
      ops_(ops),
      sharding_(sharding),
      master_(std::move(state.master)),
      m_(std::move(state.m)),
      v_(std::move(state.v)),
      host_(host_state(comm.device(), sharding, format, state)),
      ring_(host_ ? std::make_unique<OffloadRing>(comm.device(), ring_slot_bytes(sharding, format), host_->is_pinned())
                  : nullptr),
      gradients_(comm, ops, sharding, format.dtype, format.offload == Offload::All ? ring_.get() : nullptr,
                 host_ ? host_->grads : Array{}) {
    require_slope_of_activation();
    const bool needs_master = format.master && !(host_ ? host_->master_is_loaded : master_.data() != nullptr);
    if (host_) {
        arrays_ = {weights, host_->master, host_->m, host_->v, gradients_.sums()};
    } else {
        const int64_t count = sharding.state().size();
        if (!m_.data()) {
            m_ = zeros(comm.device(), count * size_of(format.dtype), "the first moments");
            v_ = zeros(comm.device(), count * size_of(format.dtype), "the second moments");
        }
        if (needs_master) master_ = zeros(comm.device(), count * size_of(DType::FP32), "the master weights");
        arrays_ = {weights, master_.as(DType::FP32), m_.as(format.dtype), v_.as(format.dtype), gradients_.sums()};
    }
    group_parameters();
    if (!needs_master) return;

    const Update widen = [&](const OptimizerArrays& arrays, const std::vector<ParameterRange>& ranges) {
        for (const ParameterRange& range : ranges)
            ops.widen(arrays.master.part(range.state_offset, range.count), weights.part(range.offset, range.count));
    };
    for (const std::vector<ParameterRange>& ranges : adamw_batches_) with_state_of(ranges, widen);
    for (const MatrixBatch& batch : muon_batches_) with_state_of(batch.matrices, widen);
    if (ring_) ring_->drain();
}

void Optimizer::group_parameters() {
    const ParameterLayout& layout = sharding_.layout();
    const int64_t capacity = ring_ ? slot_elements(sharding_) : INT64_MAX;
    int64_t room = capacity;
    const auto add_to_adamw = [&](ParameterRange rest) {
        while (rest.count > 0) {
            if (room == 0) adamw_batches_.emplace_back(), room = capacity;
            const int64_t taken = adamw_batches_.back().emplace_back(rest).count = std::min(rest.count, room);
            for (int64_t* start : {&rest.offset, &rest.first_index, &rest.state_offset, &rest.grad_offset})
                *start += taken;
            rest.count -= taken;
            room -= taken;
        }
    };
    std::map<std::string_view, size_t> open_batches;  // by the name of the matrix
    for (const Range& piece : sharding_.state().pieces(layout)) {
        const ParameterTensor& tensor = layout.tensor_at(piece.begin);
        const ParameterRange group{piece.begin,
                                   piece.size(),
                                   layout.index_of(piece.begin),
                                   tensor.spec.decay,
                                   sharding_.state().place_of(piece.begin),
                                   sharding_.gradients().place_of(piece.begin)};
        if (!sharding_.whole_matrices() || !tensor.is_layer_matrix()) {
            add_to_adamw(group);
            continue;
        }
        const auto [open, is_new] = open_batches.emplace(tensor.spec.name, muon_batches_.size());
        if (is_new) muon_batches_.push_back({tensor.rows, tensor.columns, {}});
        MatrixBatch& batch = muon_batches_[open->second];
        batch.matrices.push_back(group);
        if (int64_t(batch.matrices.size()) == muon_batch_size(batch, layout)) open_batches.erase(open);
    }
}

// Calls `update` with arrays on the device that hold these ranges' state and gradients, and with their places there.
void Optimizer::with_state_of(const std::vector<ParameterRange>& ranges, const Update& update) {
    if (!ring_) return update(arrays_, ranges);
    std::vector<ParameterRange> in_slot = ranges;
    int64_t count = 0;
    for (ParameterRange& range : in_slot) {
        range.state_offset = std::exchange(count, count + range.count);
        if (host_->grads) range.grad_offset = range.state_offset;
    }

    Arena slot(ring_->slot(++turn_));
    std::vector<OffloadRing::Copy> copies;
    const auto stage = [&](const Array& host, int64_t ParameterRange::*place) {
        const Array staged{slot.take<std::byte>(count * size_of(host.dtype)).data, host.dtype, count};
        for (size_t i = 0; i < ranges.size(); i++)
            copies.push_back({host.part(ranges[i].*place, ranges[i].count), staged.at(in_slot[i].*place)});
        return staged;
    };
    OptimizerArrays arrays = arrays_;
    for (Array* array : {&arrays.master, &arrays.m, &arrays.v}) {
        if (*array) *array = stage(*array, &ParameterRange::state_offset);
    }
    const std::vector<OffloadRing::Copy> changed = copies;
    if (host_->grads) arrays.grads = stage(arrays.grads, &ParameterRange::grad_offset);

    ring_->acquire(turn_, copies);
    update(arrays, in_slot);
    ring_->release(turn_, changed);
}

void Optimizer::step(const OptimizerStep& settings) {
    const ParameterLayout& layout = sharding_.layout();
    const std::vector<uint32_t> seeds = weight_noise_seeds(settings.key, layout.tensor_kinds());
    const auto with_noise = [&](std::vector<ParameterRange> ranges) {
        for (ParameterRange& range : ranges) {
            const ParameterTensor& tensor = layout.tensor_at(range.offset);
            range.noise = {seeds[tensor.kind], uint32_t(std::max<int64_t>(tensor.layer, 0)), tensor.first_index};
        }
        return ranges;
    };
    for (const std::vector<ParameterRange>& batch : adamw_batches_)
        with_state_of(with_noise(batch),
                      [&](const auto& arrays, const auto& ranges) { ops_.adamw(arrays, ranges, settings); });
    for (const MatrixBatch& batch : muon_batches_) {
        with_state_of(with_noise(batch.matrices), [&](const auto& arrays, const auto& matrices) {
            ops_.muon(arrays, {batch.rows, batch.columns, matrices}, settings);
        });
    }
    if (sharding_.stage() > 0) {
        for (const Bucket& bucket : sharding_.buckets()) {
            if (!bucket.shards.empty()) comm_.all_gather(arrays_.weights, bucket.shards);
        }
        comm_.wait();
    }
    if (ring_) ring_->drain();
}

int64_t Optimizer::ring_slot_bytes(const Sharding& sharding, StateFormat format) {
    if (format.offload == Offload::None) return 0;
    const int64_t elements = slot_elements(sharding);
    const int64_t bucket = format.offload == Offload::All ? sharding.largest_bucket() * size_of(format.dtype) : 0;
    return round_up(std::max(HostState::bytes(elements, elements, format), bucket), Arena::kAlignment);
}

int64_t Optimizer::muon_workspace_elements(const ParameterLayout& layout) {
    int64_t most = 0;
    for (const ParameterTensor& tensor : layout.tensors()) {
        const MatrixBatch batch{tensor.rows, tensor.columns, {}};
        if (tensor.is_layer_matrix())
            most = std::max(most, muon_batch_size(batch, layout) * batch.workspace_elements());
    }
    return most;
}

}  // namespace llmc
