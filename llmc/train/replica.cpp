#include "llmc/train/replica.h"

#include <algorithm>

#include "llmc/base/convert.h"
#include "llmc/random/normal.h"

namespace llmc {
namespace {

std::optional<Adapters> adapters_in(const ParameterLayout& trained, Network& network, const Array& weights = {}) {
    if (adapter_rank(trained.shape()) == 0) return std::nullopt;
    return Adapters(trained, network.layout(), weights);
}

OpsConfig ops_config(const ParameterLayout& layout, const ParameterLayout& trained, const RunShape& shape,
                     const Options& options) {
    const ModelShape& model = layout.shape();
    OpsConfig config{{shape.B, shape.T, model.heads, model.head_size(), model.key_heads()}, 0, shape.state.dtype};
    config.allow_tf32 = options.tf32;
    config.allow_cudnn = options.attention == AttentionKind::Auto;
    config.trains = shape.trains;
    config.gelu_fusion = int(options.gelu_fusion);
    config.exact_gelu = shape.exact_gelu;
    const auto [logit_rows, logit_columns] = Head::logits_shape(model, shape.B * shape.T);
    config.spare_bytes = logit_rows * logit_columns * size_of(build_precision());
    config.muon_elements = options.optimizer == OptimizerKind::Muon ? Optimizer::muon_workspace_elements(trained) : 0;
    config.keep_fp8_weights = shape.fp8 == Fp8::EachStep;
    int64_t& largest = adapter_rank(trained.shape()) > 0 ? config.largest_adapter : config.largest_matrix;
    for (const ParameterTensor& tensor : trained.tensors())
        largest = std::max(largest, tensor.padded_end - tensor.values.begin);
    for (const ParameterTensor& tensor : layout.tensors()) {
        if (shape.fp8 != Fp8::Off && tensor.is_layer_matrix()) config.fp8_weights.push_back(tensor.shape<2>());
    }
    return config;
}

int64_t rotated_positions(const RunShape& shape) { return std::max(shape.T, shape.window); }

int64_t rotation_bytes(const Network& network, const RunShape& shape) {
    return rotated_positions(shape) * 2 * int64_t(network.frequencies.size() * sizeof(float));
}

// The matrices that start as zeros and have not yet been trained.
std::vector<Array> zero_matrices(Device& device, const ParameterLayout& layout, const Array& weights) {
    std::vector<Array> found;
    for (const ParameterTensor& tensor : layout.tensors()) {
        if (tensor.spec.shape[1] == 0 || tensor.drawn.size() > 0) continue;
        const Array matrix = weights.part(tensor.values);
        std::vector<char> bytes(matrix.bytes());
        device.download(bytes.data(), matrix.data, matrix.bytes());
        if (std::all_of(bytes.begin(), bytes.end(), [](char byte) { return byte == 0; })) found.push_back(matrix);
    }
    return found;
}

void fill_with_noise(Device& device, const Array& matrix) {
    const int64_t period = std::clamp<int64_t>(matrix.count, kNormalBlock, 1 << 20);
    std::vector<float> noise(period), stored(period);
    Mt19937 rng(1);
    fill_normal({noise.data(), {period}}, rng, 0.02F);
    convert({reinterpret_cast<std::byte*>(stored.data()), matrix.dtype, period},
            {reinterpret_cast<std::byte*>(noise.data()), DType::FP32, period});
    for (int64_t first = 0; first < matrix.count; first += period)
        device.upload(matrix.at(first), stored.data(), std::min(period, matrix.count - first) * size_of(matrix.dtype));
}

}  // namespace

MemoryPlan Replica::plan(Network& network, const Sharding& sharding, const RunShape& shape, const Options& options) {
    const std::optional<Adapters> adapters = adapters_in(sharding.layout(), network);
    MemoryPlan plan;
    plan.weights =
        (sharding.all().size() + (adapters ? network.layout().all().size() : 0)) * size_of(build_precision());
    plan.activations = activation_bytes(network, shape, options.dropout > 0, adapters ? &*adapters : nullptr);
    plan.workspace = Ops::workspace_bytes(ops_config(network.layout(), sharding.layout(), shape, options)) +
                     rotation_bytes(network, shape) + (sharding.world().size > 1 ? Comm::reserved_bytes() : 0);
    if (!shape.trains) return plan;
    const StateFormat& format = shape.state;
    const int64_t elements = sharding.most_state_elements(), each = size_of(format.dtype);
    plan.gradients = Gradients::device_elements(sharding, format.offload == Offload::All) * each;
    plan.optimizer = format.offload == Offload::None
                         ? elements * (2 * each + (format.master ? size_of(DType::FP32) : 0))
                         : int64_t{OffloadRing::kSlots} * Optimizer::ring_slot_bytes(sharding, format);
    plan.host = HostState::bytes(elements, sharding.most_gradient_elements(), format);
    return plan;
}

Replica::Replica(Comm& comm, std::unique_ptr<Network> network, const Sharding& sharding, const RunShape& shape,
                 const Options& options, const std::function<ModelState()>& build)
    : device_(comm.device()),
      network_(std::move(network)),
      shape_(shape),
      ops_(device_, ops_config(network_->layout(), sharding.layout(), shape, options)),
      state_(build()),
      activations_(device_, plan(*network_, sharding, shape, options).activations, "the activations"),
      rotations_(device_, rotation_bytes(*network_, shape), "the table of rotations"),
      totals_(zeros(device_, 2 * sizeof(double), "the running totals")),
      arrays_{state_.weights.as(build_precision()), {}, {}, {}, {}},
      adapters_(adapters_in(sharding.layout(), *network_, arrays_.weights)),
      beta_(options.dpo) {
    if (rotations_.data())
        device_.upload(rotations_.data(), rotation_table(network_->frequencies, rotated_positions(shape)).data(),
                       rotations_.bytes());
    if (shape.trains) arrays_ = optimizer_.emplace(comm, ops_, sharding, shape.state, arrays_.weights, state_).arrays();
}

PassPlace Replica::place(int64_t first_byte) {
    return {network_->layout(),
            adapters_ ? &*adapters_ : nullptr,
            &ops_,
            &device_,
            adapters_ ? state_.frozen.as(build_precision()) : arrays_.weights,
            {activations_.data() + first_byte, {activations_.bytes() - first_byte}},
            Arena(rotations_.data())
                .take<const float>(rotated_positions(shape_), 2 * int64_t(network_->frequencies.size()))};
}

void Replica::forward_and_backward(const Batch& batch, const MicroBatch& micro, float scale) {
    Pass pass(place(), batch,
              Training{shape_.recompute, shape_.fp8 != Fp8::Off, micro, &optimizer_->gradients(),
                       Arena(totals_.data()).take<double>(1), beta_, &preferences_});
    network_->backward(pass, network_->forward(pass).backward(scale));
    pass.finish();
}

std::array<double, 2> Replica::take_losses_and_squared_gradients() {
    optimizer_->gradients().add_squares(Arena(totals_.data()).take<double>(2).slice(1, 1));
    std::array<double, 2> totals{};
    device_.download(totals.data(), totals_.data(), totals_.bytes());
    device_.zero(totals_.data(), totals_.bytes());
    return totals;
}

void Replica::update(const OptimizerStep& step) {
    const ProfiledRange range("update");
    optimizer_->step(step);
}

std::vector<float> Replica::losses(const Batch& batch) {
    Pass pass(place(), batch);
    return network_->forward(pass).losses();
}

// The cache lies in the activations' memory, so any other pass voids it.
std::vector<float> Replica::generate(const Batch& batch, std::optional<int64_t> prompted_sequence) {
    Arena arena(activations_.data());
    const KvCache cache(arena, network_->shape, build_precision(), shape_.sequences, shape_.window);
    Pass pass(place(arena.used()), batch, Generating{cache, prompted_sequence});
    return pass.next_logits([&] { return network_->forward(pass); });
}

std::vector<float> Replica::prompt_logits(const std::vector<int32_t>& prompt, int64_t sequence) {
    Batch batch(1, int64_t(prompt.size()));
    batch.inputs = prompt;
    return generate(batch, sequence);
}

std::vector<float> Replica::next_logits(const std::vector<int32_t>& tokens, int64_t past) {
    if (past == 0) return prompt_logits(tokens, 0);
    Batch batch(1, 1);
    batch.inputs = tokens;
    batch.positions[0] = int32_t(past);
    return step_logits(batch);
}

KernelChoices Replica::tune() {
    const Batch batch = random_batch(shape_.B, shape_.T, network_->shape.vocabulary);
    // A kernel is chosen only if its result is seen to be right. Behind a matrix of zeros, all gradients are zeros and
    // show nothing, so noise stands in for it meanwhile.
    const std::vector<Array> blank = zero_matrices(device_, network_->layout(), place().weights);
    for (const Array& matrix : blank) fill_with_noise(device_, matrix);
    KernelChoices choices = ops_.tune([&] {
        forward_and_backward(batch, MicroBatch::for_tuning(), 1);
        device_.zero(totals_.data(), totals_.bytes());
        device_.synchronize();
    });
    for (const Array& matrix : blank) device_.zero(matrix.data, matrix.bytes());
    ops_.adamw(arrays_, {}, {});  // updates nothing, and discards the FP8 copies of the noise
    return choices;
}

Batch random_batch(int64_t B, int64_t T, int64_t V) {
    Batch batch(B, T);
    Mt19937 rng(1);
    for (int32_t& token : batch.inputs) token = int32_t(rng.next() % V);
    batch.targets = batch.inputs;
    return batch;
}

}  // namespace llmc
