// Llama and its kin (SmolLM2, Qwen2, Qwen3, Mistral), in one file:
//
//   1. the model   2. the forward pass   3. the backward pass   4. reading config.json
//
// It reads like train_gpt2.cu, which explains the Pass and the backward pass at more length, and also shows the init
// and the training loop that this program takes from the library. What differs from GPT-2:
//
//   RMSNorm for LayerNorm, with no mean and no bias     positions turn the queries and keys, and have no table
//   a gated MLP, SwiGLU                                 several query heads share one key head and one value head
//
//   L  layers   C  channels   H  query heads   K  key heads   D  the size of a head   F  the MLP's width
//   V  tokens in the vocabulary   N  tokens in a micro-batch; every activation has a row for each

#include <cmath>

#include "llmc/cli/commands.h"

namespace llmc {

// ---------------------------------------------------------------------------------------------------------------------
// 1. The model

// When you change the model, name your change here. See docs/changing-the-model.md.
constexpr const char* kVariant = "";

// The recipe `fast` is for training from scratch, to a given loss in the least time. Its model is a Qwen3, for the norm
// on q and k, with as many weights in a block as a GPT-2 of its width: the MLP's three matrices are 8C/3 wide.
ModelShape fast_shape(ModelShape shape) {
    const int64_t C = shape.channels, tile = C < 512 ? 16 : 64;
    shape.settings.insert({{"f", 8 * C / 3 / tile * tile}, {"zero", 1}});
    // The branches soon outgrow a small embedding. A head that is the embedding must stay small, though.
    if (shape.setting("tied") == 0) shape.settings.insert({"embed", 0.1});
    return shape;
}

// The spectral norm of Muon's update grows as the rate times the root of the width. The rate was tuned at 128 channels,
// and keeps that norm at any other width. A model that starts from zeros needs no warm-up.
std::vector<std::string> fast_flags(const ModelShape& shape) {
    const double rate = 0.005 * std::sqrt(128 / double(shape.channels));
    return {"--optimizer=muon", fmt::format("--lr={:.2g}", rate), "--schedule=linear", "--final-lr-fraction=0",
            "--weight-decay=0.1"};
}

// An update by Muon costs as much as the products of about 3C tokens.
int64_t fast_step_tokens(const ModelShape& shape) { return 16 * shape.channels; }

const Recipe kFast{"fast", fast_shape, fast_flags, fast_step_tokens};

// A descriptor, such as llama:l4,c128,h4,kv2,f384,t256,v257, gives the sizes and these settings. One that is left out
// has the value in brackets.
//
//   kv  K [H]        d  D [C / H]        f  F [4C]        eps  the norms' epsilon [1e-6]
//   tied      the output layer is the embedding [0]       init  the deviation of new weights [0.02]
//   bias      attention's four matrices have biases [0]   mlpbias  the MLP's three have [0]
//   embed     the deviation of a new embedding [init]
//   zero      the head, if it is not tied, and the last matrix of each branch start as zeros [0]
//   pad       a token whose embedding gets no gradient from being looked up [none]
//   theta     the base of the rotations' frequencies [10000]
//   stretch   what long contexts divide those by [1]; with span, low and high, only the low ones
// clang-format off
const Shapes kSizes{
    {{"smollm2:135m", described("llama:l30,c576,h9,kv3,f1536,t8192,v49152,eps1e-5,theta1e5,tied1")},
     {"smollm2:360m", described("llama:l32,c960,h15,kv5,f2560,t8192,v49152,eps1e-5,theta1e5,tied1")},
     {"smollm2:1.7b", described("llama:l24,c2048,h32,f8192,t8192,v49152,eps1e-5,theta1.3e5,tied1")},
     {"llama3:1b",    described("llama:l16,c2048,h32,kv8,f8192,t131072,v128256,eps1e-5,theta5e5,tied1,"
                                "stretch32,span8192,low1,high4")},
     {"llama3:8b",    described("llama:l32,c4096,h32,kv8,f14336,t131072,v128256,eps1e-5,theta5e5,"
                                "stretch8,span8192,low1,high4")},
     {"qwen2.5:0.5b", described("qwen2:l24,c896,h14,kv2,f4864,t32768,v151936,theta1e6,tied1")},
     {"qwen2.5:7b",   described("qwen2:l28,c3584,h28,kv4,f18944,t32768,v152064,theta1e6")},
     {"qwen3:0.6b",   described("qwen3:l28,c1024,h16,kv8,d128,f3072,t40960,v151936,theta1e6,tied1")},
     {"mistral:7b",   described("mistral:l32,c4096,h32,kv8,f14336,t32768,v32768,eps1e-5,theta1e6")},
     {"fast:d6",      fast_shape(described("qwen3:l6,c384,h6,t1024,v50257"))},
     {"fast:d12",     fast_shape(described("qwen3:l12,c768,h12,t1024,v50257"))},
     {"fast:d24",     fast_shape(described("qwen3:l24,c1024,h16,t1024,v50257"))},
     {"fast:d36",     fast_shape(described("qwen3:l36,c1280,h20,t1024,v50257"))},
     {"fast:d48",     fast_shape(described("qwen3:l48,c1600,h25,t1024,v50257"))}},
    {"kv", "d", "f", "eps", "tied", "init", "embed", "zero", "bias", "mlpbias", "pad", "theta", "stretch", "span", "low",
     "high"},
    "llama:l4,c128,h4,kv2,f384,t256,v257 (layers, channels, heads, key heads, MLP width, context, vocabulary)",
    &kFast};
// clang-format on

struct LlamaBlock {
    Norm attention_norm, q_norm, k_norm, mlp_norm;  // only Qwen3 has the two in the middle
    Linear qkv, proj, gate_up, down;
};

// What a block computes on the way, and its backward pass reads again.
struct LlamaActivations {
    Activation attention_input, qkv, rotated, attention, mlp_input, gate_up, hidden;
};

struct Llama : Network {
    explicit Llama(const ModelShape& shape);
    Head forward(Pass& pass) override;
    void backward(Pass& pass, Gradient d) override;

    const int64_t L = shape.layers;
    Parameter embedding, head;
    std::vector<LlamaBlock> blocks = std::vector<LlamaBlock>(L);
    Norm norm;
    std::vector<LlamaActivations> activations = std::vector<LlamaActivations>(L);
};

// RoPE turns elements i and i + D/2 of a query or a key by the angle position * frequency i. The product of a query and
// a key then depends on their distance alone. Lower frequencies reach further, so a model for long contexts lowers
// them.
std::vector<float> rope_frequencies(const ModelShape& shape) {
    const double D = double(shape.head_size()), stretch = shape.setting("stretch", 1), span = shape.setting("span");
    const double low = shape.setting("low"), high = shape.setting("high");
    std::vector<float> frequencies;
    for (int i = 0; i < D / 2; i++) {
        const double frequency = std::pow(shape.setting("theta", 10000), -2 * i / D);
        // Llama 3 leaves alone a frequency that makes over `high` turns in its first context, of `span` tokens. It
        // stretches one that makes under `low`, and blends the two in between.
        const double turns = span * frequency / (2 * M_PI);
        const double kept = span > 0 ? std::clamp((turns - low) / (high - low), 0.0, 1.0) : 0;
        frequencies.push_back(float(frequency * (kept + (1 - kept) / stretch)));
        if (!std::isfinite(frequencies.back())) fail("RoPE needs a theta and a stretch above 0, and high above low");
    }
    return frequencies;
}

// The table of parameters, under Hugging Face's names. One product makes q, k and v, and one makes gate and up, so
// those are one tensor here. The braces name its parts, as a file has them, and the last column gives their rows.
Llama::Llama(const ModelShape& shape) : Network(shape) {
    const int64_t C = shape.channels, V = shape.vocabulary, Vp = shape.padded_vocabulary, D = shape.head_size();
    const int64_t Q = shape.heads * D, KV = shape.key_heads() * D, F = int64_t(shape.setting("f", 4.0 * double(C)));
    if (F % 8 != 0 || F < 8 || F > 8 * kMaxChannels)
        fail("the MLP's width is {}, and must be a multiple of 8 up to {}", F, 8 * kMaxChannels);
    const Init normal = Init::normal(float(shape.setting("init", 0.02))), ones = Init::constant(1);
    const Init embedded = Init::normal(float(shape.setting("embed", normal.sigma)));
    const auto matrix = [&](const char* name, int64_t outputs, int64_t inputs, Parts parts = {}) {
        return add({name, {outputs, inputs}, normal, /*decay=*/true, 0, parts});
    };
    // With zeros here, each block starts as the identity, and each token as equally likely.
    const Init last = shape.setting("zero") != 0 ? Init::constant(0) : normal;
    const auto output = [&](const char* name, int64_t outputs, int64_t inputs, int64_t used_rows = 0) {
        return add({name, {outputs, inputs}, last, /*decay=*/true, used_rows});
    };
    const auto bias = [&](bool exists, const char* name, int64_t size, Parts parts = {}) {
        return exists ? add({name, {size}, Init::constant(0), /*decay=*/false, 0, parts}) : Parameter{};
    };
    const auto gain = [&](const char* name, int64_t size) {
        return Norm{add({name, {size}, ones, /*decay=*/false}), {}, float(shape.setting("eps", 1e-6))};
    };
    const bool biases = shape.setting("bias") != 0, mlp_biases = shape.setting("mlpbias") != 0;
    const bool qkv_bias = biases || shape.family == "qwen2";

    // clang-format off
    embedding = add({"model.embed_tokens.weight", {Vp, C}, embedded, /*decay=*/true, V});
    for (LlamaBlock& w : blocks) {
        w.attention_norm = gain(            "model.layers.*.input_layernorm.weight",          C);
        w.qkv.weight     = matrix(          "model.layers.*.self_attn.{q,k,v}_proj.weight",   Q + 2 * KV, C, {Q, KV, KV});
        w.qkv.bias       = bias(qkv_bias,   "model.layers.*.self_attn.{q,k,v}_proj.bias",     Q + 2 * KV, {Q, KV, KV});
        if (shape.family == "qwen3") {
            w.q_norm     = gain(            "model.layers.*.self_attn.q_norm.weight",         D);
            w.k_norm     = gain(            "model.layers.*.self_attn.k_norm.weight",         D);
        }
        w.proj.weight    = output(          "model.layers.*.self_attn.o_proj.weight",         C, Q);
        w.proj.bias      = bias(biases,     "model.layers.*.self_attn.o_proj.bias",           C);
        w.mlp_norm       = gain(            "model.layers.*.post_attention_layernorm.weight", C);
        w.gate_up.weight = matrix(          "model.layers.*.mlp.{gate,up}_proj.weight",       2 * F, C, {F, F});
        w.gate_up.bias   = bias(mlp_biases, "model.layers.*.mlp.{gate,up}_proj.bias",         2 * F, {F, F});
        w.down.weight    = output(          "model.layers.*.mlp.down_proj.weight",            C, F);
        w.down.bias      = bias(mlp_biases, "model.layers.*.mlp.down_proj.bias",              C);
    }
    // clang-format on
    norm = gain("model.norm.weight", C);
    head = shape.setting("tied") != 0 ? embedding : output("lm_head.weight", Vp, C, V);
    frequencies = rope_frequencies(shape);
}

// ---------------------------------------------------------------------------------------------------------------------
// 2. The forward pass

void block_forward(Pass& pass, Stream& x, const LlamaBlock& w, LlamaActivations& a) {
    // x += proj(attention(rope(qkv(norm(x)))))
    a.attention_input = pass.rmsnorm(x, w.attention_norm);  // (N, C)
    a.qkv = pass.linear(a.attention_input, w.qkv);          // (N, (H + 2K) D)
    a.rotated = pass.rope(w.q_norm.gain ? pass.qk_norm(a.qkv, w.q_norm, w.k_norm) : a.qkv);
    a.attention = pass.attention(a.rotated);  // (N, H D)
    x.add(pass.linear(a.attention, w.proj));  // (N, C)

    // x += down(silu(gate(norm(x))) * up(norm(x)))
    a.mlp_input = pass.rmsnorm(x, w.mlp_norm);        // (N, C)
    a.gate_up = pass.linear(a.mlp_input, w.gate_up);  // (N, 2F)
    a.hidden = pass.swiglu(a.gate_up);                // (N, F)
    x.add(pass.linear(a.hidden, w.down));             // (N, C)
}

Head Llama::forward(Pass& pass) {
    Stream x(pass);
    x.add(pass.embed(embedding));
    for (int64_t l = 0; l < L; l++) block_forward(pass, x, blocks[l], activations[l]);
    return {pass, pass.rmsnorm(x, norm), head};  // logits = norm(x) head^T
}

// ---------------------------------------------------------------------------------------------------------------------
// 3. The backward pass
//
// The same lines in reverse. `d` is the gradient of the loss with respect to a forward op's result, and dx is that of
// the stream. A rotation's way back is the opposite rotation.

void block_backward(Pass& pass, StreamGradient& dx, const LlamaBlock& w, const LlamaActivations& a) {
    // x += down(silu(gate(norm(x))) * up(norm(x)))
    Gradient d = pass.linear_backward(dx.of_branch(), a.hidden, w.down);
    d = pass.swiglu_backward(d, a.gate_up);
    d = pass.linear_backward(d, a.mlp_input, w.gate_up);
    dx.add(pass.rmsnorm_backward(d, w.mlp_norm));

    // x += proj(attention(rope(qkv(norm(x)))))
    d = pass.linear_backward(dx.of_branch(), a.attention, w.proj);
    d = pass.attention_backward(d, a.rotated);
    d = pass.rope_backward(d);
    if (w.q_norm.gain) d = pass.qk_norm_backward(d, a.qkv, w.q_norm, w.k_norm);
    d = pass.linear_backward(d, a.attention_input, w.qkv);
    dx.add(pass.rmsnorm_backward(d, w.attention_norm));
}

void Llama::backward(Pass& pass, Gradient d) {
    StreamGradient dx(pass);
    dx.add(pass.rmsnorm_backward(std::move(d), norm));
    for (int64_t l = L - 1; l >= 0; l--) block_backward(pass, dx, blocks[l], activations[l]);
    pass.embed_backward(dx.of_branch(), embedding, {}, int32_t(shape.setting("pad", -1)));
}

// ---------------------------------------------------------------------------------------------------------------------
// 4. Reading config.json
//
// `-e FOLDER` takes a Hugging Face model as it is. The library reads the tensors that the table names. This turns the
// config into a shape, with transformers' defaults, and refuses any key that asks for maths which the passes lack.

// transformers 5 keeps these keys in rope_parameters. Earlier versions have rope_theta, and the rest in rope_scaling.
void read_rope(ModelShape& shape, const ModelConfig& config) {
    const ModelConfig rope = config.object(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
    const double theta = config.object("rope_parameters").number("rope_theta", config.number("rope_theta", 10000));
    shape.settings["theta"] = rope.number("rope_theta", theta);
    for (const ModelConfig* place : {&config, &rope}) place->require("partial_rotary_factor", 1);
    const std::string type = rope.choice(rope.has("rope_type") ? "rope_type" : "type", {"default", "linear", "llama3"});
    if (type != "default") shape.settings["stretch"] = rope.number("factor");
    if (type != "llama3") return;
    shape.settings["span"] = rope.number("original_max_position_embeddings");
    shape.settings["low"] = rope.number("low_freq_factor");
    shape.settings["high"] = rope.number("high_freq_factor");
}

// A sliding window hides nothing from a sequence that is no longer than it, so the context ends there.
int64_t read_context(const std::string& family, const ModelConfig& config) {
    const int64_t context = config.count("max_position_embeddings", family == "llama" ? 2048 : 32768);
    const bool slides = family == "mistral" || (family != "llama" && config.number("use_sliding_window", 0) != 0);
    return slides && !config.is_null("sliding_window") ? std::min(context, config.count("sliding_window", 4096))
                                                       : context;
}

ModelShape llama_from_config(const ModelConfig& config) {
    config.choice("hidden_act", {"silu", "swish"});
    config.require("attention_dropout", 0);
    const std::string family = config.choice("model_type", {"llama", "qwen2", "qwen3", "mistral"});
    const int64_t C = config.count("hidden_size"), H = config.count("num_attention_heads"),
                  V = config.count("vocab_size");
    ModelShape shape{config.count("num_hidden_layers"), C, H, read_context(family, config), V, V, family};

    const int64_t unstated_key_heads = family == "llama" || config.is_null("num_key_value_heads") ? H
                                       : family == "mistral"                                      ? 8
                                                                                                  : 32;
    shape.settings["kv"] = double(config.count("num_key_value_heads", unstated_key_heads));
    shape.settings["d"] = double(config.count("head_dim", family == "qwen3" ? 128 : C / H));
    shape.settings["f"] = double(config.count("intermediate_size"));
    shape.settings["eps"] = config.number("rms_norm_eps", 1e-6);
    const auto set_if = [&](bool applies, const char* setting, const char* key) {
        if (applies && config.number(key, 0) != 0) shape.settings[setting] = 1;
    };
    set_if(true, "tied", "tie_word_embeddings");
    set_if(family == "llama" || family == "qwen3", "bias", "attention_bias");
    set_if(family == "llama", "mlpbias", "mlp_bias");
    // As in PyTorch, a negative id counts from the end.
    if (const double pad = config.number("pad_token_id", NAN); !std::isnan(pad))
        shape.settings["pad"] = pad < 0 ? pad + double(V) : pad;
    read_rope(shape, config);
    return shape;
}

// This is all that the commands in llmc/cli know of the model. While it names no variant, they check that its passes
// still have the unchanged model's fingerprint.
const Story kLlama{"train_llama", kSizes, network_of<Llama>, kVariant, /*fingerprint=*/0x1123b66f, llama_from_config};

}  // namespace llmc

int main(int argc, char** argv) { return llmc::run_command(argc, argv, llmc::kLlama); }
