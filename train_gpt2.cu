// GPT-2, and how to train it, in one file:
//
//   1. the model      2. the forward pass   3. the backward pass   4. the update
//   5. getting the weights, from a seed or from a file             6. training     7. main
//
// This is plain C++, and it builds for a GPU (make train_gpt2cu) or a CPU (make train_gpt2). Every kernel is a method
// of `Ops`, declared in llmc/ops.h. An op takes its results first, and on a GPU it is queued and returns at once.
// Weights and activations are `floatX`, which is BF16 or FP32 as the build chooses.
//
// With several GPUs there is one process, a "rank", for each. All of them run this file, on different rows of the data.
// Each has all the weights, and is responsible for one part of them, its "shard".
//
//   B  sequences in a micro-batch   T  tokens in a sequence   N = B T, the rows of every activation

#include <cmath>

#include "llmc/base/parallel.h"
#include "llmc/cli/commands.h"
#include "llmc/data/target_rows.h"
#include "llmc/model/documents.h"
#include "llmc/random/jump_ahead.h"
#include "llmc/random/normal.h"
#include "llmc/train/session.h"

namespace llmc {

// ---------------------------------------------------------------------------------------------------------------------
// 1. The model

struct GPT2Config {
    int64_t L = 0;                  // layers
    int64_t C = 0;                  // channels: the width of the residual stream
    int64_t H = 0;                  // attention heads
    int64_t maxT = 1024;            // the longest sequence
    int64_t V = 50257;              // tokens in the vocabulary
    int64_t Vp = round_up(V, 128);  // V, padded to a size that tensor cores are fast at

    // The library knows these six numbers as a ModelShape, because a model file's header holds them.
    operator ModelShape() const { return {L, C, H, maxT, V, Vp}; }
    static GPT2Config of(const ModelShape& s) {
        return {s.layers, s.channels, s.heads, s.context, s.vocabulary, s.padded_vocabulary};
    }
};

// What `-e NAME` builds. d12 is OpenAI's 124M model, d48 has 1.5B parameters, and d72 has 7.3B.
// clang-format off
const std::pair<const char*, GPT2Config> kSizes[] = {
    {"d6",  {6, 384, 6}},    {"d12", {12, 768, 12}},  {"d24", {24, 1024, 16}}, {"d36", {36, 1280, 20}},
    {"d48", {48, 1600, 25}}, {"d60", {60, 1920, 30}}, {"d72", {72, 2880, 30}}, {"d84", {84, 3456, 36}},
    {"gpt3:c384",  {6, 384, 6, 2048}},    {"gpt3:c768",  {12, 768, 12, 2048}},  {"gpt3:c1024", {24, 1024, 16, 2048}},
    {"gpt3:c1536", {24, 1536, 16, 2048}}, {"gpt3:c2048", {24, 2048, 16, 2048}}, {"gpt3:c2560", {32, 2560, 32, 2048}},
    {"gpt3:c4096", {32, 4096, 32, 2048}}, {"gpt3:c12288", {96, 12288, 96, 2048}},
};
// clang-format on

// All the weights lie in one flat array, and all the gradients in another. These structs name the tensors in either:
// a View<n> is a pointer and n sizes. It is `In` for the weights, which ops only read, and `Grad` for the gradients.
template <template <int> class View>
struct BlockParameters {
    Norm<View> ln1, ln2;               // each has a gain and a bias
    Linear<View> qkv, proj, up, down;  // each has a weight of (outputs, inputs) and a bias
};

template <template <int> class View>
struct Parameters {
    View<2> wte, wpe;  // the embeddings of tokens and of positions
    std::vector<BlockParameters<View>> blocks;
    Norm<View> lnf;
};

// The table of parameters. Everything else follows from it: where a tensor lies in memory and in a file, the order of
// the random draws, each rank's shard, and the memory plan. It calls visit(view, description) for each tensor.
// gpt2_layout's visitor collects the descriptions. The others set each view to that tensor's weights or gradients.
template <template <int> class View, class Visit>
Parameters<View> gpt2_parameters(const GPT2Config& config, Visit visit) {
    const auto [L, C, H, maxT, V, Vp] = config;
    const Init normal = Init::normal(0.02F), ones = Init::constant(1), zeros = Init::constant(0);
    // 2L branches add into the residual stream. Scaling their last matrices keeps its variance from growing with depth.
    const Init scaled = Init::normal(0.02F * (1 / sqrtf(2 * float(L))));

    Parameters<View> p;
    p.blocks.resize(L);
    // clang-format off
    //                            name; * is the layer      shape       init    weight decay
    visit(p.wte,                 {"wte.weight",             {Vp, C},    normal, true, V});  // rows past V stay 0
    visit(p.wpe,                 {"wpe.weight",             {maxT, C},  normal, true});
    for (BlockParameters<View>& block : p.blocks) {
        visit(block.ln1.gain,    {"h.*.ln_1.weight",        {C},        ones,   false});
        visit(block.ln1.bias,    {"h.*.ln_1.bias",          {C},        zeros,  false});
        visit(block.qkv.weight,  {"h.*.attn.c_attn.weight", {3 * C, C}, normal, true});
        visit(block.qkv.bias,    {"h.*.attn.c_attn.bias",   {3 * C},    zeros,  false});
        visit(block.proj.weight, {"h.*.attn.c_proj.weight", {C, C},     scaled, true});
        visit(block.proj.bias,   {"h.*.attn.c_proj.bias",   {C},        zeros,  false});
        visit(block.ln2.gain,    {"h.*.ln_2.weight",        {C},        ones,   false});
        visit(block.ln2.bias,    {"h.*.ln_2.bias",          {C},        zeros,  false});
        visit(block.up.weight,   {"h.*.mlp.c_fc.weight",    {4 * C, C}, normal, true});
        visit(block.up.bias,     {"h.*.mlp.c_fc.bias",      {4 * C},    zeros,  false});
        visit(block.down.weight, {"h.*.mlp.c_proj.weight",  {C, 4 * C}, scaled, true});
        visit(block.down.bias,   {"h.*.mlp.c_proj.bias",    {C},        zeros,  false});
    }
    visit(p.lnf.gain,            {"ln_f.weight",            {C},        ones,   false});
    visit(p.lnf.bias,            {"ln_f.bias",              {C},        zeros,  false});
    // clang-format on
    return p;
}

ParameterLayout gpt2_layout(const ModelShape& shape) {
    std::vector<TensorSpec> table;
    gpt2_parameters<In>(GPT2Config::of(shape), [&](auto& /*view*/, const TensorSpec& spec) { table.push_back(spec); });
    return {shape, table};
}

// ---------------------------------------------------------------------------------------------------------------------
// 2. The forward pass
//
//   x = wte[token] + wpe[position]
//   in each block:   x += proj(attention(qkv(ln1(x))))
//                    x += down(gelu(up(ln2(x))))
//   logits = lnf(x) wte^T
//
// x is the residual stream. A norm follows every "x +=", so one op does both, and the stream is read only once.
// With --dropout, a random share of the first x, and of each branch's output, is set to zero in training.

// What a block computes on the way, and its backward pass reads again. `Out` is a writable view. An `OperandOut` is
// one that a matrix product reads next: with --fp8 it also keeps its largest magnitude, which sets its FP8 scale.
struct BlockActivations {
    NormActivations ln1;                     // .x is the stream as it enters the block, and .y is ln1(x)
    AttentionActivations attention;          // .qkv is its input, and .y its output
    NormActivations ln2;                     // .x is the stream after attention, and .y is ln2(x)
    Out<2> up;                               // before the GELU
    OperandOut gelu;                         // and after it
    Dropout attention_dropout, mlp_dropout;  // seeds, from which both passes compute the same masks
};

// A block, but for its first op and its last. ln1 was applied with the "x +=" before it, and gpt2_forward applies
// `down` afterwards. What is left is exactly what the backward pass may need to compute again.
void block_forward(Ops& ops, const BlockActivations& a, Out<2> branch, const BlockParameters<In>& w) {
    ops.linear(a.attention.qkv, a.ln1.y, w.qkv);                            // (N, 3C)
    ops.attention(a.attention);                                             // (N, C)
    ops.linear(branch, a.attention.y, w.proj);                              // (N, C)
    ops.add_layernorm(a.ln2, a.ln1.x, branch, w.ln2, a.attention_dropout);  // ln2.x = ln1.x + branch, and its norm
    ops.linear_gelu(a.gelu, a.up, a.ln2.y, w.up);                           // (N, 4C)
}

// The logits of all N rows would take 6 GiB at B = 64, so they are made and used this many rows at a time.
constexpr int64_t kHeadRows = 16384;

struct Activations {
    Tensor<int32_t, 2> inputs;  // (B, T)
    Span<int32_t> targets;      // (N): the token that follows each input
    Span<int32_t> document_table;
    Documents documents;  // where a sequence holds several, each is computed as if it were alone
    std::vector<BlockActivations> blocks;
    NormActivations lnf;
    Out<2> logits;       // (at most kHeadRows, Vp)
    Span<float> losses;  // (N)
    Out<2> branch;       // (N, C): a branch's output before it is added to the stream
    OperandOut dstream;  // (N, C): the gradient of the stream, in the backward pass
    Dropout embedding_dropout;

    int32_t past = 0;             // when generating: the number of tokens in the cache,
    int32_t* position = nullptr;  // and, if there are any, that number on the device
};

// Cuts the activations out of one block of memory. An Arena without a block only adds up their sizes, for the plan.
// -r trades time for memory: what the backward pass recomputes need not be kept, so all layers share one buffer for it.
// The levels are 0 Nothing, 1 Gelu, 2 Norms (the norms' outputs too) and 3 Blocks (all but each block's input).
Activations gpt2_activations(Arena& arena, const ParameterLayout& layout, int64_t B, int64_t T, Recompute recompute,
                             bool fp8 = false) {
    const GPT2Config config = GPT2Config::of(layout.shape());
    const int64_t N = B * T, C = config.C;
    const auto rows = [&](int64_t width) { return arena.take<floatX>(N, width); };
    const auto operand = [&](int64_t width) {
        return OperandOut{rows(width), fp8 ? arena.take<float>(1).data : nullptr};
    };
    const auto mean_and_rstd = [&] { return arena.take<float>(N, 2); };

    Activations acts;
    acts.inputs = arena.take<int32_t>(B, T);
    acts.targets = arena.take<int32_t>(N);
    acts.document_table = arena.take<int32_t>(document_table_size(N));
    acts.lnf = {rows(C), rows(C), mean_and_rstd()};
    acts.logits = arena.take<floatX>(std::min(N, kHeadRows), layout.tensors()[0].rows);  // a column for each row of wte
    acts.losses = arena.take<float>(N);
    acts.branch = rows(C);
    acts.dstream = operand(C);

    BlockActivations a;  // a field that a layer does not set stays the previous layer's buffer
    for (int64_t layer = 0; layer < config.L; layer++) {
        a.ln1.x = rows(C);
        a.ln1.stats = mean_and_rstd();
        a.ln2.stats = mean_and_rstd();
        if (layer == 0 || recompute < Recompute::Gelu) a.gelu = operand(4 * C);
        if (layer == 0 || recompute < Recompute::Norms) {
            a.ln1.y = operand(C);
            a.ln2.y = operand(C);
        }
        if (layer == 0 || recompute < Recompute::Blocks) {
            a.attention = {rows(3 * C), operand(C), arena.take<float>(B, config.H, T)};
            a.ln2.x = rows(C);
            a.up = rows(4 * C);
        }
        acts.blocks.push_back(a);
    }
    return acts;
}

// For generating text, each layer keeps a cache of qkv for `window` tokens. A prompt of `count` tokens fills its first
// rows. Later tokens come one at a time, and attention adds each behind the `past` ones. Nothing else is kept.
Activations gpt2_cached_activations(Arena& arena, const ParameterLayout& layout, int64_t window, int64_t past,
                                    int64_t count) {
    const GPT2Config config = GPT2Config::of(layout.shape());
    const Out<2> caches = arena.take<floatX>(config.L * window, 3 * config.C);
    int32_t* position = arena.take<int32_t>(1).data;
    Activations acts = gpt2_activations(arena, layout, 1, count, Recompute::Blocks);
    acts.past = int32_t(past);
    if (past > 0) acts.position = position;
    for (int64_t l = 0; l < config.L; l++) {
        AttentionActivations& attention = acts.blocks[l].attention;
        attention.cache = caches.slice(l * window, window);
        attention.position = acts.position;
        if (past == 0) attention.qkv = attention.cache.slice(0, count);
    }
    return acts;
}

OpsConfig gpt2_ops_config(const ParameterLayout& layout, const RunShape& shape, const Options& options) {
    // Attention's backward pass needs working memory, and borrows that of the logits, which are idle by then.
    Arena sizes;
    const int64_t spare_bytes = gpt2_activations(sizes, layout, shape.B, shape.T, shape.recompute).logits.bytes();
    return ops_config(layout, shape, options, spare_bytes);
}

// What a run of this shape will allocate. It is what --dry-run prints, and how an unset -b or -r is chosen.
MemoryPlan gpt2_plan_memory(const Sharding& sharding, const RunShape& shape, const Options& options) {
    const ParameterLayout& layout = sharding.layout();
    Arena training, sampling;  // they never run at once, so they use the same memory
    gpt2_activations(training, layout, shape.B, shape.T, shape.recompute, shape.fp8 != Fp8::Off);
    gpt2_cached_activations(sampling, layout, shape.window, 0, shape.window);
    return plan_memory(sharding, shape, kPrecision, gpt2_ops_config(layout, shape, options),
                       std::max(training.used(), sampling.used()));
}

// Everything that one rank has on its device.
struct GPT2 {
    // `build` gets the weights (section 5). The ops are made first, so that their libraries load in the meantime.
    GPT2(Comm& comm, const Sharding& sharding, const RunShape& shape, const Options& options,
         const std::function<ModelState()>& build)
        : device(comm.device()),
          layout(sharding.layout()),
          shape(shape),
          options(options),
          ops(device, gpt2_ops_config(layout, shape, options)),
          state(build()),
          activation_memory(device, gpt2_plan_memory(sharding, shape, options).activations, "the activations") {
        if (!shape.trains) return;
        optimizer.emplace(comm, ops, sharding, shape.state, arrays.weights, state);
        gradients = &optimizer->gradients();
        arrays = optimizer->arrays();  // the same weights, and now the other arrays too
    }

    // Downloads the two totals and resets them. This is the one place in a step where the host waits for a result.
    std::array<double, 2> take_totals() const {
        std::array<double, 2> values{};
        device.download(values.data(), totals.data, totals.bytes());
        device.zero(totals.data, totals.bytes());
        return values;
    }

    Device& device;
    const ParameterLayout& layout;
    GPT2Config config = GPT2Config::of(layout.shape());
    RunShape shape;  // B, T, what to recompute, and the precision of the optimizer's state
    Options options;
    Ops ops;
    ModelState state;
    DeviceBuffer activation_memory, totals_memory = zeros(device, 2 * sizeof(double), "the running totals");
    Span<double> totals = Arena(totals_memory.data()).take<double>(2);  // of a step's losses and squared gradients
    Span<double> loss_total = totals.slice(0, 1), squares_total = totals.slice(1, 1);
    OptimizerArrays arrays{state.weights.as(kPrecision), {}, {}, {}, {}};  // flat: weights, master, m, v, grads
    Parameters<In> weights = gpt2_parameters<In>(config, views_into(layout, arrays.weights));
    std::optional<Optimizer> optimizer;  // only in training
    Gradients* gradients = nullptr;      // the optimizer's
};

void gpt2_upload_batch(GPT2& model, const Activations& acts, const Batch& batch) {
    model.device.upload(acts.inputs.data, batch.inputs.data(), acts.inputs.bytes());
    model.device.upload(acts.targets.data, batch.targets.data(), acts.targets.bytes());
    if (acts.position) model.device.upload(acts.position, &acts.past, sizeof acts.past);
}

// From the tokens to the final norm. The logits are left to gpt2_logits, because they are made in parts.
void gpt2_forward(GPT2& model, const Activations& acts) {
    const ProfiledRange range("forward");
    Ops& ops = model.ops;
    const Parameters<In>& w = model.weights;
    ops.embed(acts.blocks[0].ln1.x, acts.inputs, w.wte, w.wpe,
              acts.position ? acts.position : acts.documents.positions);
    ops.dropout(acts.blocks[0].ln1.x, acts.blocks[0].ln1.x, acts.embedding_dropout);
    ops.layernorm(acts.blocks[0].ln1, w.blocks[0].ln1);
    for (int64_t l = 0; l < model.config.L; l++) {
        const BlockActivations& a = acts.blocks[l];
        block_forward(ops, a, acts.branch, w.blocks[l]);
        ops.linear(acts.branch, a.gelu, w.blocks[l].down);  // (N, C)
        // The norm that follows this "x +=" is the next block's first, or the final one.
        const bool last = l + 1 == model.config.L;
        ops.add_layernorm(last ? acts.lnf : acts.blocks[l + 1].ln1, a.ln2.x, acts.branch,
                          last ? w.lnf : w.blocks[l + 1].ln1, a.mlp_dropout);
    }
}

// The batch may have any shape with no more tokens than the planned one. FP8 is used in training only.
Activations gpt2_forward(GPT2& model, const Batch& batch, bool training = false, const Dropout& dropout = {}) {
    Arena arena(model.activation_memory.data());
    Activations acts = gpt2_activations(arena, model.layout, batch.B, batch.T, model.shape.recompute,
                                        training && model.shape.fp8 != Fp8::Off);
    int64_t place = 0;  // each gets masks of its own
    acts.embedding_dropout = dropout.at(place++);
    acts.documents = upload_documents(model.device, acts.document_table, batch);
    for (BlockActivations& a : acts.blocks) {
        a.attention.documents = acts.documents;
        a.attention_dropout = dropout.at(place++);
        a.mlp_dropout = dropout.at(place++);
    }
    gpt2_upload_batch(model, acts, batch);
    gpt2_forward(model, acts);
    return acts;
}

// In instruction tuning, only the answers' tokens are targets, and the output layer skips the other rows. This returns
// the activations with lnf.y, the targets and the losses cut down to the rows that are `kept`.
Activations gpt2_keep_rows(GPT2& model, Activations acts, const TargetRows& kept) {
    if (!kept.gathers) return acts;
    const auto rows = [&](auto tensor) { return tensor.slice(0, int64_t(kept.rows.size())); };
    model.ops.gather_rows(rows(acts.dstream), acts.lnf.y, kept.rows);  // dstream is not in use yet
    model.device.upload(acts.targets.data, kept.targets.data(), rows(acts.targets).bytes());
    acts.lnf.y = rows(acts.dstream);
    acts.targets = rows(acts.targets);
    acts.losses = rows(acts.losses);
    return acts;
}

// The logits of up to kHeadRows rows, from `first` on. The output layer is the token embedding again, without a bias.
Out<2> gpt2_logits(GPT2& model, const Activations& acts, int64_t first) {
    const int64_t rows = std::min(kHeadRows, acts.losses.size() - first);
    const Out<2> logits = acts.logits.slice(0, rows);
    model.ops.linear(logits, acts.lnf.y.slice(first, rows), {model.weights.wte, {}});
    return logits;
}

// For validation: -log of the probability that the model gives each target.
std::vector<float> gpt2_losses(GPT2& model, const Batch& batch) {
    const TargetRows kept(batch);
    const Activations acts = gpt2_keep_rows(model, gpt2_forward(model, batch), kept);
    for (int64_t first = 0; first < acts.losses.size(); first += kHeadRows) {
        const Out<2> logits = gpt2_logits(model, acts, first);
        const auto rows = [&](auto tensor) { return tensor.slice(first, logits.shape[0]); };
        model.ops.cross_entropy(rows(acts.losses), logits, rows(acts.targets), model.config.V);
    }
    return kept.spread(download_floats(model.device, acts.losses.data, acts.losses.size()));
}

// For sampling: the logits after `tokens`, which follow the `past` tokens that earlier calls left in the cache.
std::vector<float> gpt2_next_logits(GPT2& model, const std::vector<int32_t>& tokens, int64_t past) {
    Batch batch(1, int64_t(tokens.size()));
    batch.inputs = tokens;
    Arena arena(model.activation_memory.data());
    const Activations acts = gpt2_cached_activations(arena, model.layout, model.shape.window, past, batch.T);
    gpt2_upload_batch(model, acts, batch);
    const auto predict = [&] {
        gpt2_forward(model, acts);
        gpt2_logits(model, acts, batch.T - 1);
    };
    // Every token after the prompt runs the same ops on the same memory, so a GPU can launch them all in one call.
    past > 0 ? model.ops.replay(acts.logits, predict) : predict();
    return download_floats(model.device, acts.logits.data, model.config.V);
}

// ---------------------------------------------------------------------------------------------------------------------
// 3. The backward pass
//
// The forward pass in reverse. dx means the gradient of the loss with respect to x. "x += branch(x)" passes dx on
// unchanged and adds the branch's gradient to it, so one buffer, dstream, carries it from the loss down to the tokens.
//
// A backward op takes the gradients that it writes, then the gradient of its output, then what the forward op read.
// A bias's gradient is the sum of the rows of its layer's output gradient. That is left to an op that passes over those
// rows anyway. `down` and `proj` write into the stream, so theirs is the sum of dstream before the norm adds to it.

void block_backward(Ops& ops, const Activations& acts, const BlockParameters<Grad>& dw, const BlockActivations& a,
                    const BlockParameters<In>& w) {
    // d_y carries each (N, C) gradient from one op to the next. The two wide gradients take the memory of a.gelu, which
    // the first op reads before it writes there.
    const Out<2> d_y = acts.branch;
    const OperandOut dstream = acts.dstream, d_up = a.gelu;
    const OperandOut d_qkv{Out<2>{a.gelu.data, a.attention.qkv.shape}, a.gelu.amax};

    // A branch's output gets the stream's gradient through its dropout mask. The final norm's output is dead by now.
    const auto through = [&](const Dropout& dropout) {
        return ops.dropout({acts.lnf.y, dstream.amax}, dstream, dropout);
    };

    // x += down(gelu(up(ln2(x)))). The first op goes through `down` and the GELU, and the last adds into dstream.
    const OperandIn d_down = through(a.mlp_dropout);
    ops.gelu_linear_backward(d_up, dw.up.bias, dw.down.weight, d_down, a.gelu, a.up, w.down.weight);
    ops.linear_backward(d_y, dw.up.weight, d_up, a.ln2.y, w.up.weight);
    ops.branch_layernorm_backward(dstream, dw.down.bias, dw.ln2, d_y, a.ln2, w.ln2, a.mlp_dropout);

    // x += proj(attention(qkv(ln1(x))))
    const OperandIn d_proj = through(a.attention_dropout);
    ops.linear_backward(d_y, dw.proj.weight, d_proj, a.attention.y, w.proj.weight);
    ops.attention_backward(d_qkv, dw.qkv.bias, d_y, a.attention, /*spare=*/acts.logits);
    ops.linear_backward(d_y, dw.qkv.weight, d_qkv, a.ln1.y, w.qkv.weight);
    ops.branch_layernorm_backward(dstream, dw.proj.bias, dw.ln1, d_y, a.ln1, w.ln1, a.attention_dropout);
}

// Computes again what later layers have overwritten in the buffers that -r makes them share.
void block_recompute(Ops& ops, const BlockActivations& a, Out<2> branch, const BlockParameters<In>& w,
                     Recompute level) {
    if (level >= Recompute::Norms) ops.layernorm(a.ln1, w.ln1);
    if (level == Recompute::Blocks) return block_forward(ops, a, branch, w);
    if (level >= Recompute::Norms) ops.layernorm(a.ln2, w.ln2);
    if (level >= Recompute::Gelu) ops.gelu(a.gelu, a.up);
}

// Adds the batch's losses to the total, and `scale` times their gradient to the gradients. The first micro-batch of a
// step overwrites the gradients instead, so they never need zeroing. In the last, the ranks add theirs up.
void gpt2_backward(GPT2& model, const Activations& acts, const Batch& batch, float scale, const MicroBatch& micro) {
    const ProfiledRange range("backward");
    Ops& ops = model.ops;
    const Parameters<In>& w = model.weights;
    const Parameters<Grad> dw = gpt2_parameters<Grad>(model.config, model.gradients->views_for(micro));

    // The output layer runs forward and backward here, so that each chunk of logits can turn into its own gradient,
    // softmax(logits) - onehot(target), in place. Every chunk adds to all of dw.wte, and so does the embedding at the
    // end. part(i) marks the i-th of these contributions, because only the first may overwrite.
    const TargetRows kept(batch);
    const Activations head = gpt2_keep_rows(model, acts, kept);
    int64_t part = 0;
    for (int64_t first = 0; first < head.losses.size(); first += kHeadRows) {
        const ProfiledRange chunk("head");
        const Out<2> logits = gpt2_logits(model, head, first);
        const auto rows = [&](auto tensor) { return tensor.slice(first, logits.shape[0]); };
        ops.cross_entropy_with_gradient(rows(head.losses), logits, rows(head.targets), model.config.V, scale);
        ops.linear_backward(rows(acts.branch), dw.wte.part(part++), logits, rows(head.lnf.y), w.wte);
    }
    ops.add_sum(model.loss_total, head.losses);
    if (kept.gathers) ops.gather_rows(acts.lnf.y, acts.branch, kept.places);  // the skipped rows get zeros

    ops.layernorm_backward(acts.dstream, dw.lnf, kept.gathers ? acts.lnf.y : acts.branch, acts.lnf, w.lnf);
    for (int64_t l = model.config.L - 1; l >= 0; l--) {
        const ProfiledRange block("block");
        if (l < model.config.L - 1)
            block_recompute(ops, acts.blocks[l], acts.branch, w.blocks[l], model.shape.recompute);
        block_backward(ops, acts, dw.blocks[l], acts.blocks[l], w.blocks[l]);
        model.gradients->finished(l);  // they can be sent to the other ranks while the next layer computes
    }
    ops.dropout(acts.dstream, acts.dstream, acts.embedding_dropout);
    ops.embed_backward(dw.wte.part(part), dw.wpe, acts.dstream, batch.input_rows(),
                       acts.documents ? batch.positions.data() : nullptr);
    model.gradients->finished(Gradients::kEverything);
}

// ---------------------------------------------------------------------------------------------------------------------
// 4. The update
//
//   g = the gradient, scaled down to a norm of --clip if it is larger
//   m = beta1 m + (1 - beta1) g
//   v = beta2 v + (1 - beta2) g^2
//   w -= learning_rate * (m' / (sqrt(v') + epsilon) + weight_decay * w)
//
// That is AdamW, and one kernel applies it to every parameter. m and v start at 0, and m' and v' correct for that.
// Most updates are too small to change a BF16 weight, so they go to an FP32 master copy. The weight is rounded from
// there, up or down at random in proportion to the distance, and `rounding` seeds that choice.
// With -z 1 or 2, a rank keeps m and v for its shard only. It updates that, and the ranks exchange the new weights.
// With --optimizer muon, the blocks' matrices follow another rule instead, which is in llmc/formulas.h.

// g is `scale` times the summed gradients, and `norm` is its norm.
void gpt2_update(GPT2& model, int64_t step, float learning_rate, float weight_decay, float norm, RoundingKey rounding,
                 float scale = 1) {
    const ProfiledRange range("update");
    const Options& o = model.options;
    const auto beta1 = float(o.beta1), beta2 = float(o.beta2), epsilon = float(o.epsilon), clip = float(o.clip);
    if (clip > 0 && norm > clip) scale *= clip / norm;
    const auto correction = [&](float beta) { return 1 / (1 - powf(beta, float(step + 1))); };
    model.optimizer->step(
        {learning_rate, weight_decay, scale, beta1, beta2, epsilon, correction(beta1), correction(beta2), rounding});
}

// ---------------------------------------------------------------------------------------------------------------------
// 5. Getting the weights
//
// One thread takes minutes to draw d72's 7.3 billion weights. Here every core fills its part of one host buffer, the
// Upload, and that goes to the device in a single copy. Several ranks each fill a part, and then exchange the parts.
// A Range is [begin, end) in the flat array of weights, and a "piece" is a Range that lies within one tensor.

// Pinned memory can be copied at the full speed of the bus. Pinning the buffer once it is full is many times faster
// than allocating it pinned. With one rank, `filled` is one range, all the weights, so the loop makes one copy.
// It is empty in two cases. On the CPU, the threads have written the weights in place. And if the host has no room for
// the whole buffer (--staging stream), each thread has sent its values on as it made them, a megabyte at a time.
DeviceBuffer pin_and_upload(Upload& upload) {
    const std::vector<Range> filled = upload.pin();
    CopyStream copy(upload.device());
    for (const Range& range : filled)
        copy.upload(upload.on_device(range).data, upload.on_host(range).data, upload.on_host(range).bytes());
    copy.wait();
    return upload.take_array();
}

// Fills a piece by its tensor's rule in the table. Padding, such as wte's last rows, is constant and takes no draws.
void gpt2_init_piece(Upload& upload, const Range& piece, Mt19937& rng) {
    const ParameterTensor& tensor = upload.layout().tensor_at(piece.begin);
    const Init init = tensor.spec.init;
    const Range random = piece.intersect(tensor.drawn), constant{random.end, piece.end};
    upload.generate(random, [&](Span<float> out) { fill_normal(out, rng, init.sigma); });
    upload.generate(constant, [&](Span<float> out) { std::fill_n(out.data, out.size(), init.value); });
}

// llm.c and PyTorch draw every weight from one Mersenne Twister, in the table's order. Each thread here has a generator
// of its own, jumped ahead to where that one would be. So a seed gives PyTorch's weights on any number of threads.
void gpt2_init_layer(Upload& upload, const ParameterLayout& layout, int64_t layer, const Mt19937Stream& stream) {
    const size_t offset = layout.layer(layer).begin;  // not an int: it passes 2^32 in d72
    Mt19937 rng = stream.at(layout.draws_before(offset));
    for (const Range& piece : layout.pieces(layout.layer(layer))) gpt2_init_piece(upload, piece, rng);
}

// Draws a new model. "Descriptor" is llm.c's word for a name such as d12, which `layout` was made from.
DeviceBuffer gpt2_build_from_descriptor(Comm& comm, const ParameterLayout& layout, uint32_t seed,
                                        const TransferSettings& transfer) {
    // Each layer is a task. The embeddings follow as small tasks, for threads that have run out of layers. Normal
    // values are made in blocks of 16, and a multiple of 16 cuts none of them in two.
    constexpr int64_t kPieceElements = 1 << 23;
    const std::vector<Range> rest = layout.pieces_outside_layers(kPieceElements);
    const size_t L = layout.shape().layers, rank = comm.group().rank(), ranks = comm.group().size();
    const std::vector<Shard> shards = deal_out(layout, rest, ranks);  // task i belongs to rank i % ranks
    Upload upload(comm.device(), layout, kPrecision, transfer, "drawing the weights", /*held=*/RangeSet(layout.all()),
                  /*filled=*/RangeSet(shards, rank));

    const Mt19937Stream stream(seed);
    LoopErrors errors;  // an exception may not leave an OpenMP loop
#pragma omp parallel for schedule(dynamic)
    for (size_t task = rank; task < L + rest.size(); task += ranks) {
        errors.guard([&] {
            if (task < L) return gpt2_init_layer(upload, layout, task, stream);
            Mt19937 rng = stream.at(layout.draws_before(rest[task - L].begin));
            gpt2_init_piece(upload, rest[task - L], rng);
        });
    }
    errors.rethrow();
    return gather_shards(comm, pin_and_upload(upload), kPrecision, shards);
}

// Loads the weights of a model file, or any other array of a checkpoint, in the same way. A file has all the layers of
// one tensor together, and the device has all the tensors of one layer together, so the threads sort as they read.
// With `sharded`, each rank keeps only what it has read. That is how -z 1 and 2 divide the optimizer's state.
DeviceBuffer gpt2_build_from_checkpoint(Comm& comm, const Sharding& sharding, const StoredArray& stored, DType dtype,
                                        const TransferSettings& transfer, const char* what, bool sharded = false) {
    const ParameterLayout& layout = sharding.layout();
    const std::vector<Shard> shards = sharded ? sharding.shards() : shards_to_read(sharding, stored);
    const RangeSet mine(shards, comm.group().rank());
    Upload upload(comm.device(), layout, dtype, transfer, what, /*held=*/sharded ? mine : sharding.all(),
                  /*filled=*/mine);

    StoredBlocks blocks(layout, stored, mine);  // of a million elements each, with a checksum
    LoopErrors errors;
#pragma omp parallel for schedule(dynamic) num_threads(blocks.threads())
    for (size_t block = 0; block < blocks.size(); block++) {
        errors.guard([&] {
            StoredBlocks::Reader file(blocks, block);
            for (const Range& piece : blocks[block].pieces) {
                const size_t offset_in_file = layout.index_of(piece.begin);
                file.skip_to(offset_in_file);
                upload.write(piece, stored[0].dtype, [&](const Array& values) { file.read(values); });
            }
            file.verify_checksum();
        });
    }
    comm.group().share_errors<DamagedFile>([&] { errors.rethrow(); });  // so that all fall back to an older checkpoint
    return sharded ? pin_and_upload(upload) : gather_shards(comm, pin_and_upload(upload), dtype, shards);
}

// A run starts from a checkpoint (-y 1), from a model file (-e FILE), or from a seed (-e d12).
ModelState gpt2_build(Comm& comm, const RunConfig& run) {
    ModelState state;
    if (run.resumed) {
        for (const StateArray& array : arrays_to_restore(run, state))  // the weights, m, v, and any master copy
            *array.into = gpt2_build_from_checkpoint(comm, run.sharding, *array.stored, array.dtype, array.transfer,
                                                     array.what, array.sharded);
        state.offloaded = restore_offloaded_state(comm, run);  // with --offload, all but the weights stay on the host
    } else if (run.file) {
        state.weights = gpt2_build_from_checkpoint(comm, run.sharding, {run.file->weights}, kPrecision, run.transfer,
                                                   "loading the weights");
    } else {
        state.weights = gpt2_build_from_descriptor(comm, run.layout, run.seed, run.transfer);
    }
    return state;
}

// ---------------------------------------------------------------------------------------------------------------------
// 6. Training
//
// The Session looks after all that surrounds the maths: the data, logs, checkpoints, signals and the other ranks.

// A step has more tokens (-d) than fit in memory at once, so its gradient is added up over micro-batches.
// Its rows and its rounding follow from the seed and the step's number alone, so a resumed run repeats an unbroken one.
void gpt2_train_step(GPT2& model, Session& session) {
    const ProfiledRange range("step");
    session.begin_step();
    const int64_t tokens = session.tokens_per_step();  // on all ranks together
    for (int64_t i = 0; i < session.micro_batches(); i++) {
        const auto [batch, micro] = session.micro_batch(i);
        const Activations acts = gpt2_forward(model, batch, /*training=*/true, session.dropout(i));
        gpt2_backward(model, acts, batch, 1 / float(tokens), micro);
    }

    // The gradients are now summed over the ranks. Each squares its own shard, so the total counts every one once.
    model.gradients->add_squares(model.squares_total);
    const auto [losses, squares] = session.sum_over_ranks(model.take_totals());
    // The loss is the mean over the step's targets. With a mask they are fewer than its tokens, and known only now.
    const double targets = double(session.targets_in_step()), scale = double(tokens) / targets;
    const auto loss = float(losses / targets), norm = float(scale * std::sqrt(squares));
    if (session.accepts_update(loss, norm))  // not if either is NaN, or far above its recent values
        gpt2_update(model, session.step(), session.learning_rate(), session.weight_decay(), norm, session.rounding(),
                    float(scale));
    session.end_step();
}

void gpt2_train(GPT2& model, Session& session) {
    while (!session.diverged()) {
        if (session.time_to_validate()) session.validate();  // with gpt2_losses
        if (session.time_to_save()) session.save();
        if (session.time_to_sample()) session.sample();  // with gpt2_next_logits
        if (session.finished()) return;
        gpt2_train_step(model, session);
    }
}

// A GPU has several kernels for some ops. Before training, they are timed on one batch of random tokens.
KernelChoices gpt2_tune(GPT2& model) {
    const Batch batch = random_batch(model.shape.B, model.shape.T, model.config.V);
    return model.ops.tune([&] {
        gpt2_backward(model, gpt2_forward(model, batch, /*training=*/true), batch, 1, MicroBatch::for_tuning());
        model.take_totals();
    });
}

// ---------------------------------------------------------------------------------------------------------------------
// 7. main
//
// The commands (training, generate, eval and inspect) are in llmc/cli. This is all that they know of the model.

Model gpt2_open(Comm& comm, const RunConfig& run) {
    const auto model =
        std::make_shared<GPT2>(comm, run.sharding, run.shape, run.options, [&] { return gpt2_build(comm, run); });
    return {model->ops,
            model->arrays,
            [=](const Batch& batch) { return gpt2_losses(*model, batch); },
            [=](const std::vector<int32_t>& tokens, int64_t past) { return gpt2_next_logits(*model, tokens, past); },
            [=] { return gpt2_tune(*model); },
            [=](Session& session) { gpt2_train(*model, session); }};
}

const Architecture kGPT2{kPrecision, {std::begin(kSizes), std::end(kSizes)}, gpt2_layout, gpt2_plan_memory, gpt2_build,
                         gpt2_open};

}  // namespace llmc

int main(int argc, char** argv) { return llmc::run_command(argc, argv, llmc::kGPT2); }

#include "gpt2_compat.h"  // older names, for programs that include this file
