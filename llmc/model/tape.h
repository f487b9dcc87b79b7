// What a Pass remembers: each result of the forward pass, how it was made, and where it lies now.
// Only this folder includes it, because it names the build's precision.
#pragma once
#include <deque>

#include "llmc/model/pass.h"
#include "llmc/model/pass_memory.h"

namespace llmc {

enum class Op { Embed, Sum, LayerNorm, RmsNorm, Linear, Gelu, SwiGlu, QkNorm, Rope, Attention, Statistics };

// No level of -r goes this far.
constexpr auto kAlwaysKept = Recompute(int(Recompute::Blocks) + 1);

struct Value {
    Op op;
    int64_t width;
    Value* input = nullptr;
    std::array<Parameter, 2> parameters{};
    Recompute dropped_from = Recompute::Blocks;  // the least -r at which it is not kept for the backward pass

    std::function<void()> compute{};  // calls Tape::write, and queues the op
    Buffer buffer{};                  // empty until it is computed, and once its memory is lent on
    bool feeds_fp8 = false;
    float* amax = nullptr;
    int64_t index = 0;

    Value* statistics = nullptr;  // FP32, of a norm or of attention
    Value* low_rank = nullptr;    // of a linear that has an adapter: its input after A
    float epsilon = 0;

    // Of a Sum, which is input + dropout(branch). The first has no input.
    Value* branch = nullptr;
    Dropout dropout{};
    std::optional<int64_t> begins_layer{};  // -1 for what follows the last layer
};

struct Derivative {
    Derivative(PassMemory& memory, Value& of) : memory(memory), of(&of) {}
    Derivative(const Derivative&) = delete;
    ~Derivative() { memory.give_back(buffer); }

    PassMemory& memory;
    Value* of;
    Buffer buffer;
    float* amax = nullptr;
    Gradient pending_from;     // the gradient of a linear's or a norm's result, if that op's backward has yet to run
    Gradient same_as;          // the stream's, if this is the gradient of a branch, and has no memory of its own
    bool bias_summed = false;  // another op adds its rows to the bias's gradient, and has measured it for FP8
};

struct Tape {
    Tape(const PassPlace& place, const Batch& batch, std::optional<Training> training,
         std::optional<Generating> generating);

    // ---- Results
    Value& record(Value value);
    OperandOut write(Value& value);
    OperandOut read(Value& value);  // computes it if need be
    void drop(Value& value) { memory.give_back(value.buffer); }
    Value& record_statistics(int64_t floats, Recompute dropped_from);
    float* floats_of(const Value& statistics) const { return reinterpret_cast<float*>(statistics.buffer.data); }
    Out<2> rows_in(const Buffer& buffer, int64_t width) const {
        return {reinterpret_cast<floatX*>(buffer.data), {N, width}};
    }
    Buffer borrow(int64_t width) { return memory.borrow(width * int64_t{sizeof(floatX)}); }
    float* new_amax() { return memory.keep_values<float>(1); }

    // ---- Gradients of results
    Gradient derivative_of(Value& value) { return std::make_shared<Derivative>(memory, value); }
    OperandOut view(const Derivative& d) const;
    OperandOut read(Derivative& d);  // runs its pending op, if it has one

    // ---- Parameters
    const ParameterTensor& tensor(Parameter p) const { return place.layout.tensor_of_row(p.row); }
    template <int Rank>
    In<Rank> weights(Parameter p) const {
        if (!p) return {};
        return {reinterpret_cast<const floatX*>(place.weights.at(tensor(p).values.begin)), tensor(p).shape<Rank>()};
    }
    OperandIn matrix(Parameter p) const { return {weights<2>(p), nullptr, p.row}; }
    LinearWeights linear_weights(const Value& y) const {
        return {matrix(y.parameters[0]), weights<1>(y.parameters[1])};
    }
    NormWeights norm_weights(const Value& y) const {
        return {weights<1>(y.parameters[0]), weights<1>(y.parameters[1]), y.epsilon, y.op == Op::LayerNorm};
    }
    HeadTransform head_transform(const Value* norm, bool rotates) const;

    // Where the next contribution to a parameter's gradient goes. Only a step's very first one overwrites.
    template <int Rank>
    Grad<Rank> gradient(Parameter p) {
        if (!p || place.adapters) return {};
        const int64_t part = contributions[p.row]++;
        return ops ? training->gradients->of<Rank>(tensor(p)).part(part) : Grad<Rank>{};
    }

    // ---- LoRA. These take a linear's result.
    int64_t adapter_row(const Value& y) const {
        return place.adapters ? place.adapters->rows[y.parameters[0].row] : -1;
    }
    const ParameterTensor& adapter_tensor(const Value& y, int which) const {  // 0 for A, and 1 for B
        return place.adapters->layout.tensor_of_row(adapter_row(y) + which);
    }
    Adapter adapter(const Value& y) const;

    // ---- Errors in a story
    std::string describe(const Value& value) const;
    void require_width(const Value& x, int64_t width, const std::string& reader) const;
    void require_shape(Parameter p, int64_t rows, int64_t columns) const;

    const PassPlace place;
    Ops* const ops = place.ops;
    const ModelShape& shape = place.layout.shape();
    const Batch& batch;
    const int64_t N = batch.B * batch.T;
    const std::optional<Training> training;
    const std::optional<Generating> generating;
    PassMemory memory{place.memory, N};

    Tensor<int32_t, 2> tokens;
    Span<int32_t> targets;
    Span<float> losses;
    Out<2> logits;
    Documents documents;
    const int32_t* positions = nullptr;  // null if each sequence counts from 0

    std::deque<Value> values;
    size_t layer_begin = 0;  // of the values that the forward pass has not yet lent on
    size_t layer_end = 0;    // of those that the backward pass still needs
    int64_t layer = -1, dropouts = 0, attentions = 0;
    bool in_backward = false;
    std::vector<int64_t> contributions;  // to each row of the table
    std::optional<ProfiledRange> pass_range, layer_range;
};

// Fails if the story has not yet set this activation.
Value& value_of(Activation x);

}  // namespace llmc
