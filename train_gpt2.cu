// GPT-2, and how to train it, in one file:
//
//   1. the model   2. the forward pass   3. the backward pass   4. getting the weights   5. training
//
// This is plain C++, and it builds for a GPU (make train_gpt2cu) or a CPU (make train_gpt2). All that two models would
// share is in llmc/: the kernels, the memory, the data, checkpoints, and the commands.
//
// With several GPUs there is one process, a "rank", for each. All of them run this file, on different rows of the data.
//
//   L  layers   C  channels, the width of the residual stream   V  tokens in the vocabulary, and Vp with padding
//   N  tokens in a micro-batch; every activation has a row for each

#include <cmath>

#include "llmc/base/parallel.h"
#include "llmc/cli/commands.h"
#include "llmc/random/jump_ahead.h"
#include "llmc/random/normal.h"
#include "llmc/train/session.h"

namespace llmc {

// ---------------------------------------------------------------------------------------------------------------------
// 1. The model

// When you change the model, name your change here. Its files record the name, so that no other build takes them for
// its own, and nothing exports them as GPT-2. See docs/changing-the-model.md.
constexpr const char* kVariant = "";

// V is padded to a size that tensor cores are fast at. The rows past V stay zero, and are never predicted.
ModelShape gpt2_shape(int64_t layers, int64_t channels, int64_t heads, int64_t context = 1024, int64_t V = 50257) {
    return {layers, channels, heads, context, V, round_up(V, 128)};
}

// What `-e NAME` builds. d12 is OpenAI's 124M model, d48 has 1.5B parameters, and d72 has 7.3B.
// clang-format off
const std::vector<std::pair<std::string, ModelShape>> kSizes{
    {"d6",  gpt2_shape(6, 384, 6)},    {"d12", gpt2_shape(12, 768, 12)},  {"d24", gpt2_shape(24, 1024, 16)},
    {"d36", gpt2_shape(36, 1280, 20)}, {"d48", gpt2_shape(48, 1600, 25)}, {"d60", gpt2_shape(60, 1920, 30)},
    {"d72", gpt2_shape(72, 2880, 30)}, {"d84", gpt2_shape(84, 3456, 36)},
    {"gpt3:c384",  gpt2_shape(6, 384, 6, 2048)},    {"gpt3:c768",   gpt2_shape(12, 768, 12, 2048)},
    {"gpt3:c1024", gpt2_shape(24, 1024, 16, 2048)}, {"gpt3:c1536",  gpt2_shape(24, 1536, 16, 2048)},
    {"gpt3:c2048", gpt2_shape(24, 2048, 16, 2048)}, {"gpt3:c2560",  gpt2_shape(32, 2560, 32, 2048)},
    {"gpt3:c4096", gpt2_shape(32, 4096, 32, 2048)}, {"gpt3:c12288", gpt2_shape(96, 12288, 96, 2048)},
};
// clang-format on

// A Parameter names one tensor, and stands for both its weights and its gradient. A Norm is two of them, a gain and a
// bias. So is a Linear, with a weight of (outputs, inputs). A bias that the table below does not add is left out.
struct Block {
    Norm ln1, ln2;
    Linear qkv, proj, up, down;
};

// What a block computes on the way, and its backward pass reads again.
struct BlockActivations {
    Activation ln1, qkv, attention, ln2, up, gelu;
};

struct GPT2 : Network {
    explicit GPT2(const ModelShape& shape);
    Head forward(Pass& pass) override;
    void backward(Pass& pass, Gradient d) override;

    const int64_t L = shape.layers;
    Parameter wte, wpe;  // the embeddings of tokens and of positions
    std::vector<Block> blocks = std::vector<Block>(L);
    Norm lnf;
    std::vector<BlockActivations> activations = std::vector<BlockActivations>(L);
};

// The table of parameters. Everything else follows from it: where a tensor lies in memory and in a file, the order of
// the random draws, and which rank updates it.
GPT2::GPT2(const ModelShape& shape) : Network(shape) {
    const int64_t C = shape.channels, V = shape.vocabulary, Vp = shape.padded_vocabulary;
    const Init normal = Init::normal(0.02F), ones = Init::constant(1), zeros = Init::constant(0);
    // 2L branches add into the residual stream. Scaling their last matrices keeps its variance from growing with depth.
    const Init scaled = Init::normal(0.02F * (1 / sqrtf(2 * float(L))));

    // clang-format off
    //                           name; * is the layer      shape               init    weight decay, rows in use
    wte                  = add({"wte.weight",             {Vp, C},            normal, true, V});
    wpe                  = add({"wpe.weight",             {shape.context, C}, normal, true});
    for (Block& w : blocks) {
        w.ln1.gain       = add({"h.*.ln_1.weight",        {C},                ones,   false});
        w.ln1.bias       = add({"h.*.ln_1.bias",          {C},                zeros,  false});
        w.qkv.weight     = add({"h.*.attn.c_attn.weight", {3 * C, C},         normal, true});
        w.qkv.bias       = add({"h.*.attn.c_attn.bias",   {3 * C},            zeros,  false});
        w.proj.weight    = add({"h.*.attn.c_proj.weight", {C, C},             scaled, true});
        w.proj.bias      = add({"h.*.attn.c_proj.bias",   {C},                zeros,  false});
        w.ln2.gain       = add({"h.*.ln_2.weight",        {C},                ones,   false});
        w.ln2.bias       = add({"h.*.ln_2.bias",          {C},                zeros,  false});
        w.up.weight      = add({"h.*.mlp.c_fc.weight",    {4 * C, C},         normal, true});
        w.up.bias        = add({"h.*.mlp.c_fc.bias",      {4 * C},            zeros,  false});
        w.down.weight    = add({"h.*.mlp.c_proj.weight",  {C, 4 * C},         scaled, true});
        w.down.bias      = add({"h.*.mlp.c_proj.bias",    {C},                zeros,  false});
    }
    lnf.gain             = add({"ln_f.weight",            {C},                ones,   false});
    lnf.bias             = add({"ln_f.bias",              {C},                zeros,  false});
    // clang-format on
}

// ---------------------------------------------------------------------------------------------------------------------
// 2. The forward pass
//
// A Pass is one micro-batch on its way through the model. Its ops are in llmc/model/pass.h. It finds the memory for
// each result, and fuses neighbouring ops where it has a kernel for that. x is the residual stream. With --dropout, a
// random share of whatever is added to it is set to zero in training.

void block_forward(Pass& pass, Stream& x, const Block& w, BlockActivations& a) {
    // x += proj(attention(qkv(ln1(x))))
    a.ln1 = pass.layernorm(x, w.ln1);         // (N, C)
    a.qkv = pass.linear(a.ln1, w.qkv);        // (N, 3C): the queries, keys and values of every head
    a.attention = pass.attention(a.qkv);      // (N, C)
    x.add(pass.linear(a.attention, w.proj));  // (N, C)

    // x += down(gelu(up(ln2(x))))
    a.ln2 = pass.layernorm(x, w.ln2);    // (N, C)
    a.up = pass.linear(a.ln2, w.up);     // (N, 4C)
    a.gelu = pass.gelu(a.up);            // (N, 4C)
    x.add(pass.linear(a.gelu, w.down));  // (N, C)
}

Head GPT2::forward(Pass& pass) {
    Stream x(pass);
    x.add(pass.embed(wte, wpe));  // wte[token] + wpe[position]
    for (int64_t l = 0; l < L; l++) block_forward(pass, x, blocks[l], activations[l]);
    return Head(pass, pass.layernorm(x, lnf), wte);  // logits = lnf(x) wte^T: the output layer is the embedding again
}

// ---------------------------------------------------------------------------------------------------------------------
// 3. The backward pass
//
// The same lines in reverse. `d` is the gradient of the loss with respect to a forward op's result. That op's backward
// op turns it into the gradient of the op's input, and adds to the gradients of the op's parameters. For y = x w^T + b:
//
//   dx = dy w      dw += dy^T x      db += the sum of dy's rows
//
// "x += branch(x)" has two ways back. The gradient dx passes through unchanged, and it also goes through the branch,
// whose result is added to it. dx.of_branch() is what enters the branch: dx, less whatever dropout had set to zero.

void block_backward(Pass& pass, StreamGradient& dx, const Block& w, const BlockActivations& a) {
    // x += down(gelu(up(ln2(x))))
    Gradient d = pass.linear_backward(dx.of_branch(), a.gelu, w.down);
    d = pass.gelu_backward(d, a.up);
    d = pass.linear_backward(d, a.ln2, w.up);
    dx.add(pass.layernorm_backward(d, w.ln2));

    // x += proj(attention(qkv(ln1(x))))
    d = pass.linear_backward(dx.of_branch(), a.attention, w.proj);
    d = pass.attention_backward(d, a.qkv);
    d = pass.linear_backward(d, a.ln1, w.qkv);
    dx.add(pass.layernorm_backward(d, w.ln1));
}

// The Head has gone first. The gradient of its logits is softmax(logits) - onehot(target), divided by the number of
// targets in the step. From that it has added to wte's gradient, and made `d`, that of lnf(x).
void GPT2::backward(Pass& pass, Gradient d) {
    StreamGradient dx(pass);
    dx.add(pass.layernorm_backward(std::move(d), lnf));
    for (int64_t l = L - 1; l >= 0; l--) block_backward(pass, dx, blocks[l], activations[l]);
    pass.embed_backward(dx.of_branch(), wte, wpe);
}

// ---------------------------------------------------------------------------------------------------------------------
// 4. Getting the weights
//
// One thread takes minutes to draw d72's 7.3 billion weights. Here every core fills its part of one host buffer, the
// Upload, and that goes to the device in a single copy. Several ranks each fill a part, and then exchange the parts.
// All the weights lie in one flat array, as its `layout` says. A Range is [begin, end) in that array, and a "piece" is
// a Range that lies within one tensor.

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
DeviceBuffer gpt2_build_from_descriptor(Comm& comm, const ParameterLayout& layout, uint32_t seed, DType dtype,
                                        const TransferSettings& transfer) {
    // Each layer is a task. The embeddings follow as small tasks, for threads that have run out of layers. Normal
    // values are made in blocks of 16, and a multiple of 16 cuts none of them in two.
    constexpr int64_t kPieceElements = 1 << 23;
    const std::vector<Range> rest = layout.pieces_outside_layers(kPieceElements);
    const size_t L = layout.shape().layers, rank = comm.group().rank(), ranks = comm.group().size();
    const std::vector<Shard> shards = deal_out(layout, rest, ranks);  // task i belongs to rank i % ranks
    Upload upload(comm.device(), layout, dtype, transfer, "drawing the weights", /*held=*/RangeSet(layout.all()),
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
    return gather_shards(comm, pin_and_upload(upload), dtype, shards);
}

// Loads the weights of a model file, or any other array of a checkpoint, in the same way. A file has all the layers of
// one tensor together, and the device has all the tensors of one layer together, so the threads sort as they read.
// Each rank reads some Ranges, its "shards". With `sharded`, it keeps only those. That is how -z 1 and 2 divide the
// optimizer's state.
DeviceBuffer gpt2_build_from_checkpoint(Comm& comm, const Sharding& sharding, const StoredArray& stored, DType dtype,
                                        const TransferSettings& transfer, const char* what, bool sharded) {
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
                upload.write(piece, blocks[block].section->dtype, [&](const Array& values) { file.read(values); });
            }
            file.verify_checksum();
        });
    }
    comm.group().share_errors<DamagedFile>([&] { errors.rethrow(); });  // so that all fall back to an older checkpoint
    return sharded ? pin_and_upload(upload) : gather_shards(comm, pin_and_upload(upload), dtype, shards);
}

// ---------------------------------------------------------------------------------------------------------------------
// 5. Training
//
// A Replica is one rank's copy of the model, with its gradients and its optimizer. The Session looks after all that
// surrounds the maths: the data, logs, checkpoints, signals and the other ranks.

// AdamW, which one kernel applies to every parameter:
//
//   g = the gradient, scaled down to a norm of --clip if it is larger
//   m = beta1 m + (1 - beta1) g
//   v = beta2 v + (1 - beta2) g^2
//   w -= learning_rate * (m' / (sqrt(v') + epsilon) + weight_decay * w)
//
// m and v start at 0, and m' and v' correct for that. Most updates are too small to change a BF16 weight, so they go
// to an FP32 master copy. The weight is rounded from there, up or down at random in proportion to the distance.
// With -z 1 or 2, a rank keeps m and v for its own share of the weights. It updates those, and the ranks exchange them.
// With --optimizer muon, the blocks' matrices follow another rule instead, which is in llmc/formulas.h.
//
// The gradient is `scale` times the sums that the backward passes left, and `norm` is its norm.
void gpt2_update(Replica& replica, const Session& session, float scale, float norm) {
    const Options& o = session.options();
    const auto beta1 = float(o.beta1), beta2 = float(o.beta2), epsilon = float(o.epsilon), clip = float(o.clip);
    if (clip > 0 && norm > clip) scale *= clip / norm;
    const auto correction = [&](float beta) { return 1 / (1 - powf(beta, float(session.step() + 1))); };
    replica.update({session.learning_rate(), float(o.weight_decay), scale, beta1, beta2, epsilon, correction(beta1),
                    correction(beta2), session.rounding()});
}

// A step has more tokens (-d) than fit in memory at once, so its gradient is added up over micro-batches.
// Its rows and its rounding follow from the seed and the step's number alone, so a resumed run repeats an unbroken one.
void gpt2_train_step(Replica& replica, Session& session) {
    session.begin_step();
    const int64_t tokens = session.tokens_per_step();  // on all ranks together
    for (int64_t i = 0; i < session.micro_batches(); i++) {
        const auto [batch, micro] = session.micro_batch(i);
        replica.forward_and_backward(batch, micro, 1 / float(tokens));  // sections 2 and 3
    }

    // The gradients are now summed over the ranks. This is the one place in a step where the host waits for a GPU.
    const auto [losses, squares] = session.sum_over_ranks(replica.take_losses_and_squared_gradients());
    // The loss is the mean over the step's targets. With a mask they are fewer than its tokens, and known only now.
    const double targets = double(session.targets_in_step()), scale = double(tokens) / targets;
    const auto loss = float(losses / targets), norm = float(scale * std::sqrt(squares));
    if (session.accepts_update(loss, norm))  // not if either is NaN, or far above its recent values
        gpt2_update(replica, session, float(scale), norm);
    session.end_step();
}

void gpt2_train(Replica& replica, Session& session) {
    while (!session.diverged()) {
        if (session.time_to_validate()) session.validate();
        if (session.time_to_save()) session.save();
        if (session.time_to_sample()) session.sample();
        if (session.finished()) return;
        gpt2_train_step(replica, session);
    }
}

// This is all that the commands in llmc/cli know of the model. While it names no variant, they check that its passes
// still have the unchanged GPT-2's fingerprint.
const Story kGPT2{"train_gpt2",
                  {kSizes},
                  network_of<GPT2>,
                  kVariant,
                  /*fingerprint=*/0xd27b0c05,
                  /*from_config=*/nullptr,
                  gpt2_build_from_descriptor,
                  gpt2_build_from_checkpoint,
                  gpt2_train};

}  // namespace llmc

int main(int argc, char** argv) { return llmc::run_command(argc, argv, llmc::kGPT2); }
