// The forward ops. Each checks its shapes, for both back ends, and records how to compute its result.
#include "llmc/model/stream.h"
#include "llmc/model/tape.h"

namespace llmc {
namespace {

Activation computed(Tape& t, Value& y) {
    t.read(y);
    return {&y};
}

// The layer before is done with, so what -r does not keep of it is free. Only the terms of `sum` are still needed.
void lend_on(Tape& t, const Value& sum) {
    for (; t.layer_begin < size_t(sum.index); t.layer_begin++) {
        Value& value = t.values[t.layer_begin];
        if (value.buffer.borrowed && &value != sum.input && &value != sum.branch) t.drop(value);
    }
}

// If x is a sum that is still to be computed, one kernel does that too.
void compute_norm(Tape& t, Value& y) {
    Value& x = *y.input;
    const bool adds = x.op == Op::Sum && x.input && !x.buffer;
    const In<2> residual = t.read(adds ? *x.input : x), branch = adds ? t.read(*x.branch) : OperandOut{};
    const bool lends = adds && !t.in_backward && x.begins_layer >= 0;
    if (lends) lend_on(t, x);
    t.write(*y.statistics);
    const NormActivations a{t.write(x), t.write(y), {t.floats_of(*y.statistics), {t.N, 2}}};
    if (t.ops && adds) t.ops->add_layernorm(a, residual, branch, t.norm_weights(y), x.dropout);
    if (t.ops && !adds) t.ops->layernorm(a, t.norm_weights(y));
    if (adds) t.drop(*x.branch);
    if (lends && x.input->buffer.borrowed) t.drop(*x.input);
}

// A layer begins at the first norm of the stream whose gain belongs to it.
Activation normalize(Tape& t, Op op, Value* x, const Norm& w) {
    if (!x) fail("the forward pass takes a norm of the stream before anything is added to it");
    for (const Parameter p : {w.gain, w.bias}) t.require_shape(p, 1, x->width);
    const int64_t layer = t.tensor(w.gain).layer;
    if (x->op == Op::Sum && layer != t.layer) {
        x->begins_layer = t.layer = layer;
        x->dropped_from = kAlwaysKept;
    }
    Value& y =
        t.record({op, x->width, x, {w.gain, w.bias}, layer < 0 ? kAlwaysKept : Recompute::Norms, {}, {}, layer >= 0});
    y.epsilon = w.epsilon;
    y.statistics = &t.record_statistics(2, kAlwaysKept);
    y.compute = [&t, &y] { compute_norm(t, y); };
    if (x->op == Op::Sum && x->input) x->compute = y.compute;
    return computed(t, y);
}

void require_heads(const Tape& t, const Value& qkv, const char* reader) {
    t.require_width(qkv, (t.shape.heads + 2 * t.shape.key_heads()) * t.shape.head_size(), reader);
}

}  // namespace

// The first term is the sum itself, and keeps its memory. Later sums are computed by their norms.
void Stream::add(Activation branch) {
    Tape& t = tape_;
    Value& term = value_of(branch);
    if (sum_ && !sum_->buffer) fail("the forward pass adds to the stream twice, and needs a norm of it in between");
    t.require_width(term, t.shape.channels, "the stream");
    Value& sum = t.record({Op::Sum, term.width, sum_});
    sum.branch = &term;
    if (t.training) sum.dropout = t.training->micro.dropout.at(t.dropouts++);
    term.dropped_from = sum_ ? Recompute::Nothing : kAlwaysKept;
    sum.compute = [&t, &sum] {
        const Out<2> x = t.read(*sum.branch);
        sum.buffer = std::exchange(sum.branch->buffer, {});
        if (t.ops) t.ops->dropout(x, x, sum.dropout);
    };
    sum_ = &sum;
}

Activation Pass::embed(Parameter wte, Parameter wpe) {
    Tape& t = *tape_;
    Value& y = t.record({Op::Embed, t.tensor(wte).columns, nullptr, {wte, wpe}});
    t.require_shape(wte, round_up(t.shape.padded_vocabulary, 8), y.width);
    t.require_shape(wpe, t.shape.context, y.width);
    y.compute = [&t, &y, wte, wpe] {
        const Out<2> x = t.write(y);
        if (t.ops) t.ops->embed(x, t.tokens, t.weights<2>(wte), t.weights<2>(wpe), t.positions);
    };
    return {&y};
}

Activation Pass::layernorm(Stream& x, const Norm& w) { return normalize(*tape_, Op::LayerNorm, x.sum_, w); }
Activation Pass::layernorm(Activation x, const Norm& w) { return normalize(*tape_, Op::LayerNorm, &value_of(x), w); }
Activation Pass::rmsnorm(Stream& x, const Norm& w) { return normalize(*tape_, Op::RmsNorm, x.sum_, w); }

Activation Pass::linear(Activation x, const Linear& w) {
    Tape& t = *tape_;
    const ParameterTensor& matrix = t.tensor(w.weight);
    if (value_of(x).width != matrix.columns) t.require_width(*x.value, matrix.columns, matrix.name());
    t.require_shape(w.bias, 1, matrix.rows);
    Value& y = t.record({Op::Linear, matrix.rows, x.value, {w.weight, w.bias}});
    if (t.adapter_row(y) >= 0)
        y.low_rank = &t.record({Op::Statistics, t.adapter_tensor(y, 0).rows, nullptr, {}, kAlwaysKept});
    y.compute = [&t, &y] {
        const OperandIn input = t.read(*y.input);
        const Out<2> output = t.write(y), low_rank = y.low_rank ? t.write(*y.low_rank) : OperandOut{};
        if (t.ops) t.ops->linear(output, input, t.linear_weights(y));
        if (t.ops && y.low_rank) t.ops->adapt(output, low_rank, input, t.adapter(y));
    };
    return {&y};
}

Activation Pass::gelu(Activation x) {
    Tape& t = *tape_;
    Value& y = t.record({Op::Gelu, value_of(x).width, x.value, {}, Recompute::Gelu, {}, {}, true});
    y.compute = [&t, &y] {
        Value& pre = *y.input;
        const bool fuses = pre.op == Op::Linear && !pre.buffer && !pre.low_rank;
        const OperandIn input = t.read(fuses ? *pre.input : pre);
        const OperandOut before = t.write(pre), after = t.write(y);
        if (t.ops) fuses ? t.ops->linear_gelu(after, before, input, t.linear_weights(pre)) : t.ops->gelu(after, input);
    };
    return computed(t, y);
}

Activation Pass::swiglu(Activation gate_up) {
    Tape& t = *tape_;
    t.require_width(value_of(gate_up), round_up(gate_up.value->width, 16), "swiglu");
    Value& y = t.record({Op::SwiGlu, gate_up.value->width / 2, gate_up.value, {}, Recompute::Gelu, {}, {}, true});
    y.compute = [&t, &y] {
        const In<2> input = t.read(*y.input);
        const OperandOut output = t.write(y);
        if (t.ops) t.ops->swiglu(output, input);
    };
    return computed(t, y);
}

Activation Pass::qk_norm(Activation qkv, const Norm& q, const Norm& k) {
    Tape& t = *tape_;
    require_heads(t, value_of(qkv), "qk_norm");
    for (const Parameter gain : {q.gain, k.gain}) t.require_shape(gain, 1, t.shape.head_size());
    if (q.bias || k.bias || q.epsilon != k.epsilon) fail("qk_norm takes two gains with one epsilon, and no bias");
    Value& y = t.record({Op::QkNorm, qkv.value->width, qkv.value, {q.gain, k.gain}, Recompute::Norms});
    y.epsilon = q.epsilon;
    y.compute = [&t, &y] {
        const In<2> input = t.read(*y.input);
        const Out<2> output = t.write(y);
        if (t.ops) t.ops->transform_heads(output, input, t.head_transform(&y, false));
    };
    return {&y};
}

// One kernel does a qk_norm before it too. Otherwise it works in place, since its backward op needs no input.
Activation Pass::rope(Activation qkv) {
    Tape& t = *tape_;
    require_heads(t, value_of(qkv), "rope");
    if (t.ops && t.place.rotations.shape[1] != t.shape.head_size())
        fail("rope needs Network::frequencies, with one for each of a head's {} pairs", t.shape.head_size() / 2);
    const Value* norm = qkv.value->op == Op::QkNorm ? qkv.value : nullptr;
    Value& y = t.record({Op::Rope, qkv.value->width, qkv.value, {}, qkv.value->dropped_from});
    y.compute = [&t, &y, norm] {
        const In<2> input = t.read(norm ? *norm->input : *y.input);
        if (!norm) y.buffer = std::exchange(y.input->buffer, {});
        const Out<2> output = t.write(y);
        if (t.ops) t.ops->transform_heads(output, input, t.head_transform(norm, true));
    };
    return computed(t, y);
}

Activation Pass::attention(Activation qkv) {
    Tape& t = *tape_;
    require_heads(t, value_of(qkv), "attention");
    Out<3> cache;
    if (t.generating) {
        if (t.attentions == t.generating->cache.layers()) fail("generating text needs one attention op in each layer");
        cache = t.generating->cache.of_layer<floatX>(t.attentions++);
        if (const auto sequence = t.generating->prompted_sequence) cache = cache.slice(*sequence, 1);
    }
    Value& y =
        t.record({Op::Attention, t.shape.heads * t.shape.head_size(), qkv.value, {}, Recompute::Blocks, {}, {}, true});
    y.statistics = &t.record_statistics(t.shape.heads, Recompute::Blocks);
    y.compute = [&t, &y, cache] {
        const Out<2> input = t.read(*y.input);
        t.write(*y.statistics);
        const Tensor<float, 3> lse{t.floats_of(*y.statistics), {t.batch.B, t.shape.heads, t.batch.T}};
        const AttentionActivations a{input, t.write(y), lse, t.documents, cache, t.generating ? t.positions : nullptr};
        if (t.ops) t.ops->attention(a);
    };
    return computed(t, y);
}

}  // namespace llmc
