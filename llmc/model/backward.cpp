// The backward ops. A linear's and a norm's wait until their result is needed, so that the next op can fuse with them.
//
// A bias's gradient is the sum of the rows of its layer's gradient. Where an op passes over those rows anyway, it sums
// them on the way: the GELU's, and that of the norm which adds to the stream's gradient.
#include "llmc/model/stream.h"
#include "llmc/model/tape.h"

namespace llmc {
namespace {

// The forward op's result that `d` is the gradient of, if the story's line mirrors that op.
Value& mirrored(const Tape& t, const Gradient& d, const Value& line) {
    if (!d) fail("the backward pass gives no gradient to {}", t.describe(line));
    Value& y = *d->of;
    if (y.op == line.op && y.parameters == line.parameters && (!line.input || y.input == line.input)) return y;
    fail("the backward pass goes through {}{}, where the forward pass had {}{}; make it mirror the forward pass",
         t.describe(line), line.input ? " of " + t.describe(*line.input) : "", t.describe(y),
         y.input ? " of " + t.describe(*y.input) : "");
}

Gradient pending(Tape& t, Gradient d) {
    t.read(*d);
    Gradient dx = t.derivative_of(*d->of->input);
    dx->pending_from = std::move(d);
    return dx;
}

// For an op that works in place: the gradient of its input, in the memory of `d`.
Gradient in_place(Tape& t, Derivative& d, Value& x) {
    t.read(d);
    if (d.same_as) fail("a branch of the stream ends in {}; end it in a linear or a norm", t.describe(*d.of));
    Gradient dx = t.derivative_of(x);
    dx->buffer = std::exchange(d.buffer, {});
    return dx;
}

Parameter bias_of(const Value& y) { return y.op == Op::Linear ? y.parameters[1] : Parameter{}; }
bool runs_in_fp8(const Value& y) { return y.op == Op::Linear && y.input->feeds_fp8; }

// The gradient of a linear's result, ready for that linear's two products.
OperandIn product_operand(Tape& t, Derivative& d) {
    if (std::exchange(d.bias_summed, true) || !(bias_of(*d.of) || runs_in_fp8(*d.of))) return t.view(d);
    if (runs_in_fp8(*d.of)) d.amax = t.new_amax();
    const Grad<1> dbias = t.gradient<1>(bias_of(*d.of));
    if (t.ops) t.ops->add_bias_gradient(dbias, t.view(d));
    return t.view(d);
}

NormActivations norm_activations(Tape& t, Value& y) {
    return {t.read(*y.input), {}, {t.floats_of(*y.statistics), {t.N, 2}}};
}
NormGradients norm_gradients(Tape& t, const Value& y) {
    return {t.gradient<1>(y.parameters[0]), t.gradient<1>(y.parameters[1])};
}

void adapter_backward(Tape& t, Value& y, Out<2> dx, In<2> dy, In<2> x) {
    const In<2> low_rank = t.write(*y.low_rank);
    Buffer room = t.borrow(low_rank.shape[1]);
    const auto gradient = [&](int which) { return t.training->gradients->of<2>(t.adapter_tensor(y, which)); };
    if (t.ops)
        t.ops->adapt_backward(dx, t.rows_in(room, low_rank.shape[1]), gradient(0), gradient(1), dy, low_rank, x,
                              t.adapter(y));
    t.memory.give_back(room);
}

void run_pending(Tape& t, Derivative& dx) {
    const Gradient d = std::exchange(dx.pending_from, nullptr);
    Value& y = *d->of;
    if (y.op == Op::Linear) {
        const OperandIn dy = product_operand(t, *d), x = t.read(*y.input);
        const Grad<2> dw = t.gradient<2>(y.parameters[0]);
        dx.buffer = t.borrow(y.input->width);
        if (t.ops) t.ops->linear_backward(t.view(dx), dw, dy, x, t.matrix(y.parameters[0]));
        if (y.low_rank) adapter_backward(t, y, t.view(dx), dy, x);
    } else {
        const NormActivations a = norm_activations(t, y);
        const NormGradients dw = norm_gradients(t, y);
        dx.buffer = t.borrow(y.width);
        if (t.ops) t.ops->layernorm_backward(t.view(dx), dw, t.view(*d), a, t.norm_weights(y));
    }
}

// The layer's activations are free, and its gradients can go to the other ranks while the next layer computes.
void finish_layer(Tape& t, const Value& first) {
    for (; t.layer_end > size_t(first.index); t.layer_end--) t.drop(t.values[t.layer_end - 1]);
    t.layer_range.reset();
    if (!t.ops) return;
    if (*first.begins_layer >= 0) t.training->gradients->finished(*first.begins_layer);
    if (first.input) t.layer_range.emplace("block");
}

}  // namespace

OperandOut Tape::read(Derivative& d) {
    if (d.pending_from) run_pending(*this, d);
    return view(d);
}

Gradient StreamGradient::of_branch() {
    Tape& t = tape_;
    if (!sum_ || undone_) fail("the backward pass needs the gradient of a norm of the stream before that of a branch");
    undone_ = sum_->of;
    Gradient d = t.derivative_of(*undone_->branch);
    d->bias_summed = true;
    d->same_as = sum_;
    if (!undone_->dropout.is_on()) return d;
    d->same_as = t.derivative_of(*undone_->branch);
    d->same_as->buffer = t.borrow(undone_->width);
    if (t.training->fp8) d->same_as->amax = t.new_amax();
    if (t.ops) t.ops->dropout(t.view(*d), t.view(*sum_), undone_->dropout);
    return d;
}

void StreamGradient::add(const Gradient& d) {
    Tape& t = tape_;
    if (!d || !d->pending_from || d->of->op != Op::Sum || (sum_ && (!undone_ || undone_->input != d->of)))
        fail(
            "the backward pass adds to the stream's gradient what does not come from the norm that opened this branch");
    if (!sum_) {
        sum_ = d;
        if (t.training->fp8) sum_->amax = t.new_amax();
        t.read(*sum_);
    } else {
        const Gradient dy = std::exchange(d->pending_from, nullptr);
        const NormActivations a = norm_activations(t, *dy->of);
        const NormGradients dw = norm_gradients(t, *dy->of);
        const Grad<1> dbias = t.gradient<1>(bias_of(*undone_->branch));
        sum_->of = d->of;
        if (t.ops)
            t.ops->branch_layernorm_backward(t.view(*sum_), dbias, dw, t.view(*dy), a, t.norm_weights(*dy->of),
                                             undone_->dropout);
    }
    undone_ = nullptr;
    if (sum_->of->begins_layer) finish_layer(t, *sum_->of);
}

void Pass::embed_backward(const Gradient& d, Parameter wte, Parameter wpe, int32_t padding_token) {
    Tape& t = *tape_;
    mirrored(t, d, {Op::Embed, 0, nullptr, {wte, wpe}});
    const In<2> dx = t.read(*d);
    Grad<2> dwte = t.gradient<2>(wte);
    const Grad<2> dwpe = t.gradient<2>(wpe);
    if (!t.ops || !dwte.data) return;
    // The op adds to the rows of this batch's tokens only. With a tied head, that has begun the sum.
    if (std::exchange(dwte.begins, false))
        t.place.device->zero(dwte.data, dwte.shape[0] * dwte.shape[1] * size_of(dwte.dtype));
    std::vector<int32_t> tokens = t.batch.inputs;
    std::replace(tokens.begin(), tokens.end(), padding_token, -1);
    t.ops->embed_backward(dwte, dwpe, dx, {tokens.data(), t.tokens.shape},
                          t.documents ? t.batch.positions.data() : nullptr);
}

Gradient Pass::layernorm_backward(Gradient d, const Norm& w) {
    mirrored(*tape_, d, {Op::LayerNorm, 0, nullptr, {w.gain, w.bias}});
    return pending(*tape_, std::move(d));
}

Gradient Pass::rmsnorm_backward(Gradient d, const Norm& w) {
    mirrored(*tape_, d, {Op::RmsNorm, 0, nullptr, {w.gain, w.bias}});
    return pending(*tape_, std::move(d));
}

Gradient Pass::linear_backward(const Gradient& d, Activation x, const Linear& w) {
    mirrored(*tape_, d, {Op::Linear, 0, &value_of(x), {w.weight, w.bias}});
    return pending(*tape_, d);
}

// Fused with the linear that read the GELU, the result takes the GELU's own memory, which that op reads first.
Gradient Pass::gelu_backward(const Gradient& d, Activation x) {
    Tape& t = *tape_;
    Value &y = mirrored(t, d, {Op::Gelu, 0, &value_of(x)}), &pre = *y.input;
    const bool fuses = d->pending_from && d->pending_from->of->op == Op::Linear && !t.place.adapters;
    const Gradient upstream = fuses ? std::exchange(d->pending_from, nullptr) : nullptr;
    const OperandIn dy = fuses ? product_operand(t, *upstream) : OperandIn{},
                    activated = fuses ? t.read(y) : OperandOut{};
    if (fuses) d->buffer = std::exchange(y.buffer, {});
    Gradient dx = in_place(t, *d, pre);
    const In<2> before = t.read(pre);
    if (runs_in_fp8(pre)) dx->amax = t.new_amax();
    dx->bias_summed = true;
    const Parameter weight = fuses ? upstream->of->parameters[0] : Parameter{};
    const Grad<1> dbias = t.gradient<1>(bias_of(pre));
    const Grad<2> dw = t.gradient<2>(weight);
    if (t.ops && fuses) t.ops->gelu_linear_backward(t.view(*dx), dbias, dw, dy, activated, before, t.matrix(weight));
    if (t.ops && !fuses) t.ops->gelu_backward(t.view(*dx), dbias, before);
    return dx;
}

Gradient Pass::swiglu_backward(const Gradient& d, Activation gate_up) {
    Tape& t = *tape_;
    Value& y = mirrored(t, d, {Op::SwiGlu, 0, &value_of(gate_up)});
    const In<2> dy = t.read(*d);
    const Out<2> x = t.read(*y.input);
    Gradient dx = t.derivative_of(*y.input);
    dx->buffer = std::exchange(y.input->buffer, {});
    t.drop(y);
    if (t.ops) t.ops->swiglu_backward(x, dy);
    return dx;
}

// After a qk_norm, the rotation is left to that norm's backward op, whose kernel does both.
Gradient Pass::rope_backward(const Gradient& d) {
    Tape& t = *tape_;
    Value& x = *mirrored(t, d, {Op::Rope, 0}).input;
    if (x.op == Op::QkNorm) return pending(t, d);
    Gradient dx = in_place(t, *d, x);
    if (t.ops) t.ops->transform_heads_backward(t.view(*dx), {}, {}, {}, t.head_transform(nullptr, true));
    return dx;
}

Gradient Pass::qk_norm_backward(const Gradient& d, Activation qkv, const Norm& q, const Norm& k) {
    Tape& t = *tape_;
    const Value& y = mirrored(t, d, {Op::QkNorm, 0, &value_of(qkv), {q.gain, k.gain}});
    const bool rotates = d->pending_from && d->pending_from->of->op == Op::Rope;
    Gradient dx = in_place(t, rotates ? *std::exchange(d->pending_from, nullptr) : *d, *y.input);
    const In<2> x = t.read(*y.input);
    const Grad<1> dq = t.gradient<1>(q.gain), dk = t.gradient<1>(k.gain);
    if (t.ops) t.ops->transform_heads_backward(t.view(*dx), dq, dk, x, t.head_transform(&y, rotates));
    return dx;
}

// cuDNN works in the logits' memory, which is idle by now.
Gradient Pass::attention_backward(const Gradient& d, Activation qkv) {
    Tape& t = *tape_;
    Value& y = mirrored(t, d, {Op::Attention, 0, &value_of(qkv)});
    const In<2> dy = t.read(*d);
    const Out<2> attended = t.read(y), input = t.read(*y.input);
    const Tensor<float, 3> lse{t.floats_of(*y.statistics), {t.batch.B, t.shape.heads, t.batch.T}};
    Gradient dx = t.derivative_of(*y.input);
    dx->buffer = t.borrow(y.input->width);
    if (t.ops) t.ops->attention_backward(t.view(*dx), dy, {input, attended, lse, t.documents}, t.logits);
    return dx;
}

void Pass::finish() {
    Tape& t = *tape_;
    for (size_t row = 0; row < t.contributions.size(); row++) {
        if (t.contributions[row] > 0 || t.place.adapters) continue;
        fail("the backward pass gives no gradient to {}; use it in both passes, or take it out of the table",
             t.tensor({int64_t(row)}).name());
    }
    if (t.ops) t.training->gradients->finished(Gradients::kEverything);
}

}  // namespace llmc
