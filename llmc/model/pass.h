// One batch's way through a network. A story writes its forward and backward passes with these ops.
//
// The Pass gives each result its memory, and the story holds only names for them. So it is the Pass that follows -r: it
// lends one buffer to several layers, and computes a result again if the backward pass needs one that is gone. It also
// runs a `linear` only when its result is needed, so that it can fuse the product with the op that follows.
#pragma once
#include <functional>
#include <memory>
#include <optional>

#include "llmc/data/loader.h"
#include "llmc/model/adapters.h"
#include "llmc/model/dpo.h"
#include "llmc/model/kv_cache.h"
#include "llmc/optim/gradients.h"

namespace llmc {

// A row of the table of parameters. It converts to false if the model has no such tensor.
struct Parameter {
    int64_t row = -1;

    explicit operator bool() const { return row >= 0; }
    bool operator==(const Parameter& other) const { return row == other.row; }
};

struct Linear {
    Parameter weight, bias{};  // (outputs, inputs), and (outputs) if there is one
};

struct Norm {
    Parameter gain, bias{};
    float epsilon = 1e-5F;
};

// The result of a forward op: a matrix with a row for each token.
struct Activation {
    struct Value* value = nullptr;
};

// The gradient of the loss with respect to one Activation. Its memory is free again once nothing names it.
using Gradient = std::shared_ptr<struct Derivative>;

// Where a pass runs. Without `ops` it only counts memory.
struct PassPlace {
    const ParameterLayout& layout;
    const Adapters* adapters = nullptr;  // with them, the layout's own parameters are frozen
    Ops* ops = nullptr;
    Device* device = nullptr;
    Array weights{};
    Span<std::byte> memory{};
    Tensor<const float, 2> rotations{};  // of rotation_table()
};

// What a pass with a backward half needs too.
struct Training {
    Recompute recompute = Recompute::Nothing;
    bool fp8 = false;
    MicroBatch micro{};
    Gradients* gradients = nullptr;
    Span<double> loss_total{};

    // For a batch of pairs.
    double beta = 0;
    Preferences* preference_total = nullptr;
};

// A pass that generates text. Its batch is a prompt, which fills one sequence of the cache from its start; or else one
// token for each of the cache's first sequences, at the batch's positions.
struct Generating {
    KvCache cache;
    std::optional<int64_t> prompted_sequence;
};

class Head;
class Stream;

class Pass {
public:
    // Each uploads the batch, which must outlive the pass.
    Pass(const PassPlace& place, const Batch& batch);
    Pass(const PassPlace& place, const Batch& batch, const Training& training);
    Pass(const PassPlace& place, const Batch& batch, const Generating& generating);
    ~Pass();

    // ---- Forward

    // wte[token] + wpe[position]
    Activation embed(Parameter wte, Parameter wpe = {});

    // (x - mean) / sqrt(variance + epsilon) * gain + bias
    Activation layernorm(Stream& x, const Norm& w);
    Activation layernorm(Activation x, const Norm& w);

    // x / sqrt(mean(x^2) + epsilon) * gain
    Activation rmsnorm(Stream& x, const Norm& w);

    // x weight^T + bias
    Activation linear(Activation x, const Linear& w);

    // The function in llmc/formulas.h.
    Activation gelu(Activation x);

    // silu(gate) * up, which are the two halves of each row.
    Activation swiglu(Activation gate_up);

    // A row of qkv holds the query heads, then the key heads, then the value heads. These two leave the values alone.
    // The first is an rmsnorm of each head on its own, with gains of a head's size.
    Activation qk_norm(Activation qkv, const Norm& q, const Norm& k);
    Activation rope(Activation qkv);

    // softmax(q k^T / sqrt(head size)) v, over this and the earlier tokens of the document.
    Activation attention(Activation qkv);

    // ---- Backward
    //
    // Each takes the gradient of the forward op's result, and what it needs of that op's inputs. It adds to the
    // gradients of the op's parameters, and returns the gradient of its input. It fails if `d` belongs to another op.

    // The row of `padding_token` gets no gradient here, as in PyTorch's Embedding.
    void embed_backward(const Gradient& d, Parameter wte, Parameter wpe = {}, int32_t padding_token = -1);
    Gradient layernorm_backward(Gradient d, const Norm& w);
    Gradient rmsnorm_backward(Gradient d, const Norm& w);
    Gradient linear_backward(const Gradient& d, Activation x, const Linear& w);
    Gradient gelu_backward(const Gradient& d, Activation x);
    Gradient swiglu_backward(const Gradient& d, Activation gate_up);
    Gradient qk_norm_backward(const Gradient& d, Activation qkv, const Norm& q, const Norm& k);
    Gradient rope_backward(const Gradient& d);
    Gradient attention_backward(const Gradient& d, Activation qkv);

    // ---- For the library

    // Ends the backward pass. Fails if it has left a parameter without a gradient.
    void finish();

    // For a generating pass: the logits after each sequence's last token, one row of the vocabulary after the other.
    std::vector<float> next_logits(const std::function<Head()>& forward);

    struct Tape& tape() {
        return *tape_;
    }

private:
    std::unique_ptr<Tape> tape_;
};

// The cosine and the sine, side by side, of each position times each frequency.
std::vector<float> rotation_table(const std::vector<float>& frequencies, int64_t positions);

}  // namespace llmc
