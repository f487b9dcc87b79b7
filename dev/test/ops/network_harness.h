// What the tests of whole networks share.
#pragma once
#include <numeric>

#include "dev/test/ops/harness.h"
#include "llmc/train/replica.h"

namespace llmc {

// The parameters in file order, from an array in device order.
inline Values in_file_order(Device& device, const ParameterLayout& layout, const Array& array) {
    const Values on_device = read(device, array);
    Values values(layout.parameter_count());
    for (const ParameterTensor& t : layout.tensors())
        std::copy_n(&on_device[t.values.begin], t.values.size(), &values[t.first_index]);
    return values;
}

inline double mean(const std::vector<float>& values) {
    return std::accumulate(values.begin(), values.end(), 0.0) / double(values.size());
}

// Unlike a fresh model's, these weights are large and have no ones or zeros, so every path carries signal.
inline ModelState lively_state(Device& device, const ParameterLayout& layout) {
    std::vector<floatX> values(layout.all().size());
    Mt19937 generator(7);
    for (const Range& piece : layout.pieces_at_indices({0, layout.parameter_count()})) {
        const bool is_gain = layout.tensor_at(piece.begin).spec.init.value == 1;
        for (int64_t i = piece.begin; i < piece.end; i++)
            values[i] = round_to<floatX>(float(generator.next() % 2001) * 0.0005F - (is_gain ? -0.5F : 0.5F));
    }
    ModelState state{DeviceBuffer(device, int64_t(values.size() * sizeof(floatX)), "a test"), {}, {}, {}};
    device.upload(state.weights.data(), values.data(), state.weights.bytes());
    return state;
}

struct TrialPlan {
    ParameterLayout layout;
    RunShape shape;
    Sharding sharding{layout};
};

// A replica with lively weights, and what it refers to.
struct Trial : TrialPlan, Replica {
    Trial(Comm& comm, std::unique_ptr<Network>&& network, const RunShape& shape, const Options& options)
        : TrialPlan{network->layout(), shape}, Replica(comm, std::move(network), sharding, shape, options, [&] {
              return lively_state(comm.device(), layout);
          }) {}
};

struct NetworkTest : OpTest {
    ProcessGroup group;
    Comm comm{device, group};

    std::unique_ptr<Trial> lively(std::unique_ptr<Network> network, const RunShape& shape, int gelu_fusion = -1) {
        Options options;
        options.gelu_fusion = gelu_fusion;
        options.tf32 = false;
        options.dropout = 0.5;  // for the memory plan; a micro-batch says what is dropped
        return std::make_unique<Trial>(comm, std::move(network), shape, options);
    }

    Batch random_batch(int64_t B, int64_t T, int64_t V) {
        Batch batch(B, T);
        batch.inputs = random_tokens(B * T, V);
        batch.targets = random_tokens(B * T, V);
        return batch;
    }

    struct Result {
        double loss, norm;
        Values grads;
    };

    // Runs the batch in micro-batches of the model's own size.
    Result gradient(Trial& model, const Batch& whole, Dropout dropout = {}) {
        Batch part(model.shape.B, whole.T);
        part.masked = whole.masked;
        const auto tokens = int64_t(whole.inputs.size()), each = int64_t(part.inputs.size());
        for (int64_t first = 0; first < tokens; first += each) {
            std::copy_n(&whole.inputs[first], each, part.inputs.begin());
            std::copy_n(&whole.targets[first], each, part.targets.begin());
            std::copy_n(&whole.positions[first], each, part.positions.begin());
            dropout.first_row = first;
            model.forward_and_backward(part,
                                       {RoundingKey().with(first), first == 0, first + each == tokens, false, dropout},
                                       1 / float(tokens));
        }
        const auto [losses, squares] = model.take_losses_and_squared_gradients();
        return {losses / double(tokens), std::sqrt(squares), in_file_order(device, model.layout, model.arrays().grads)};
    }

    // Moves each tensor both ways along two directions, and compares the change of the model's own loss with the
    // gradient's forecast. Along the gradient, a wrong size shows; along a fixed pattern, so does a gradient that was
    // left at zero. Another batch goes first, so that a gradient which a step fails to begin anew shows too.
    void check_gradient(std::unique_ptr<Network> network, Recompute recompute = Recompute::Nothing) {
        const auto model = lively(std::move(network), {2, 5, recompute, {}}, /*gelu_fusion=*/2);
        const ParameterLayout& layout = model->layout;
        const Batch batch = random_batch(2, 5, layout.shape().vocabulary);
        gradient(*model, random_batch(2, 5, layout.shape().vocabulary));
        const Values grads = gradient(*model, batch).grads,
                     weights = in_file_order(device, layout, model->arrays().weights);
        for (const ParameterTensor& tensor : layout.tensors()) {
            const Values along(&grads[tensor.first_index], &grads[tensor.first_index + tensor.values.size() - 1] + 1);
            Values across(along.size());
            for (size_t i = 0; i < across.size(); i++) across[i] = std::sin(double(i * i + 1));
            for (const Values& direction : {along, across}) {
                const double length =
                    std::sqrt(std::inner_product(direction.begin(), direction.end(), direction.begin(), 1e-30));
                const auto loss_at = [&](double distance) {
                    std::vector<floatX> moved(direction.size());
                    for (size_t i = 0; i < moved.size(); i++)
                        moved[i] =
                            round_to<floatX>(float(weights[tensor.first_index + i] + distance * direction[i] / length));
                    const Array to = model->arrays().weights.part(tensor.values);
                    device.upload(to.data, moved.data(), to.bytes());
                    return mean(model->losses(batch));
                };
                // Over this step, the loss's FP32 rounding of about 3e-7 makes an error of 3e-5, and its curvature
                // under 0.5%.
                constexpr double kStep = 1e-2;
                const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
                loss_at(0);
                EXPECT_NEAR(std::inner_product(along.begin(), along.end(), direction.begin(), 0.0) / length, slope,
                            1e-4 + 5e-3 * std::abs(slope))
                    << tensor.name();
            }
        }
    }
};

}  // namespace llmc
