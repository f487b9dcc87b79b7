// The library under a network that is nothing like GPT-2, and under networks with mistakes.
#include "dev/test/ops/network_harness.h"

namespace llmc {
namespace {

enum class Mistake { None, Width, BiasShape, Skipped, WrongInput, Unused, Unset };

// No position table and no bias but one; an untied head at the table's end; fewer key heads than query heads, of
// another size than the channels imply; an MLP that is narrower than qkv; and a norm with its own epsilon.
struct Unusual : Network {
    struct Layer {
        Norm attention_norm, q_norm, k_norm, mlp_norm, inner_norm;
        Linear qkv, proj, gate_up, down;
        Activation normed, projected, rotated, attended, mlp_input, gated, hidden, activated, inner;
    };

    explicit Unusual(Mistake mistake = Mistake::None, int64_t layers = 2)
        : Network({layers, 16, 4, 20, 11, 11, "unusual", "", {{"kv", 2}, {"d", 8}}}), mistake(mistake), layers(layers) {
        const auto matrix = [&](const char* name, int64_t rows, int64_t columns) {
            return add({name, {rows, columns}, Init::normal(1), true});
        };
        const auto gain = [&](const char* name, int64_t size) { return add({name, {size}, Init::constant(1), false}); };
        frequencies = {1, 0.5F, 0.1F, 0.01F};
        wte = add({"wte", {11, 16}, Init::normal(1), true, 11});
        for (Layer& w : this->layers) {
            w.attention_norm = {gain("*.attention_norm", 16), {}, 0.1F};
            w.qkv = {matrix("*.qkv", 64, 16), gain("*.qkv_bias", mistake == Mistake::BiasShape ? 48 : 64)};
            w.q_norm = {gain("*.q_norm", 8)};
            w.k_norm = {gain("*.k_norm", 8)};
            w.proj = {matrix("*.proj", 16, mistake == Mistake::Width ? 16 : 32)};
            w.mlp_norm = {gain("*.mlp_norm", 16)};
            w.gate_up = {matrix("*.gate_up", 32, 16)};
            w.inner_norm = {gain("*.inner_norm", 16)};
            w.down = {matrix("*.down", 16, 16)};
        }
        if (mistake == Mistake::Unused) gain("spare", 8);
        norm = {gain("norm", 16)};
        head = add({"head", {11, 16}, Init::normal(1), true, 11});
    }

    Head forward(Pass& pass) override {
        Stream x(pass);
        x.add(pass.embed(wte));
        for (Layer& l : layers) {
            l.normed = pass.rmsnorm(x, l.attention_norm);
            l.projected = pass.linear(l.normed, l.qkv);
            l.rotated = pass.rope(pass.qk_norm(l.projected, l.q_norm, l.k_norm));
            l.attended = pass.attention(l.rotated);
            x.add(pass.linear(l.attended, l.proj));
            l.mlp_input = pass.layernorm(x, l.mlp_norm);
            l.gated = pass.linear(l.mlp_input, l.gate_up);
            l.hidden = pass.swiglu(l.gated);
            l.inner = pass.layernorm(pass.gelu(l.hidden), l.inner_norm);
            x.add(pass.linear(mistake == Mistake::Unset ? l.activated : l.inner, l.down));
        }
        return {pass, pass.rmsnorm(x, norm), head};
    }

    void backward(Pass& pass, Gradient d) override {
        StreamGradient dx(pass);
        dx.add(pass.rmsnorm_backward(d, norm));
        for (auto l = layers.rbegin(); l != layers.rend(); ++l) {
            d = pass.linear_backward(dx.of_branch(), mistake == Mistake::WrongInput ? l->hidden : l->inner, l->down);
            d = pass.gelu_backward(pass.layernorm_backward(d, l->inner_norm), l->hidden);
            d = pass.linear_backward(pass.swiglu_backward(d, l->gated), l->mlp_input, l->gate_up);
            dx.add(pass.layernorm_backward(d, l->mlp_norm));
            d = pass.attention_backward(pass.linear_backward(dx.of_branch(), l->attended, l->proj), l->rotated);
            if (mistake != Mistake::Skipped) d = pass.rope_backward(d);
            d = pass.qk_norm_backward(d, l->projected, l->q_norm, l->k_norm);
            dx.add(pass.rmsnorm_backward(pass.linear_backward(d, l->normed, l->qkv), l->attention_norm));
        }
        pass.embed_backward(dx.of_branch(), wte);
    }

    Mistake mistake;
    std::vector<Layer> layers;
    Parameter wte, head;
    Norm norm;
};

using PassTest = NetworkTest;

TEST_F(PassTest, GradientOfAnUnusualNetwork) {
    if (kBf16) GTEST_SKIP() << "finite differences of the model's own loss need FP32";
    check_gradient(std::make_unique<Unusual>());
}

TEST_F(PassTest, EachLevelOfRecomputationTakesLessMemoryAndChangesNoBit) {
    const Batch batch = random_batch(2, 16, 11);
    const Dropout dropout = Dropout::of(0.25, RoundingKey().with(1), 0);
    for (const Fp8 fp8 : {Fp8::Off, Fp8::EachStep}) {
        if (fp8 != Fp8::Off && !has_fp8()) continue;
        Values kept;
        int64_t bytes_before = INT64_MAX;
        for (const Recompute level : {Recompute::Nothing, Recompute::Gelu, Recompute::Norms, Recompute::Blocks}) {
            const RunShape shape{2, 16, level, {}, true, 0, fp8};
            const Values grads = gradient(*lively(std::make_unique<Unusual>(), shape), batch, dropout).grads;
            if (kept.empty()) kept = grads;
            EXPECT_TRUE(close(grads, kept, 0, 0)) << int(level);
            Unusual deep(Mistake::None, 8);
            const int64_t bytes = activation_bytes(deep, shape, true);
            EXPECT_LT(bytes, std::exchange(bytes_before, bytes)) << int(level);
        }
    }
}

TEST_F(PassTest, CachedLogitsAreThoseOfTheWholeSequence) {
    const auto model = lively(std::make_unique<Unusual>(), {1, 20, Recompute::Blocks, {}, false, 20});
    const std::vector<int32_t> tokens = random_tokens(9, 11);
    std::vector<float> cached = model->next_logits({tokens.begin(), tokens.begin() + 3}, 0);
    for (int64_t t = 3; t < 9; t++) cached = model->next_logits({tokens[t]}, t);
    const std::vector<float> whole = model->next_logits(tokens, 0);
    EXPECT_TRUE(close({cached.begin(), cached.end()}, {whole.begin(), whole.end()}, 0, 16 * kRounding));
}

TEST_F(PassTest, AnUntiedHeadLiesBesideTheEmbeddingAndLargeVocabulariesTakeShorterChunks) {
    const ParameterLayout layout = Unusual().layout();
    EXPECT_EQ(layout.tensors()[1].name(), "head");
    EXPECT_EQ(Sharding(layout).bucket_at(layout.tensors()[1].values.end - 1), 0);
    EXPECT_EQ(Head::logits_shape({1, 8, 1, 8, 151936, 151936}, 1 << 20)[0], 5376);
}

TEST_F(PassTest, MistakesAreNamedBeforeAnythingIsComputed) {
    const std::pair<Mistake, const char*> cases[] = {
        {Mistake::Width, "0.proj takes rows of 16 values, and is given the 32 of attention"},
        {Mistake::BiasShape, "0.qkv_bias the shape 1 x 48, and the forward pass needs 1 x 64"},
        {Mistake::Skipped, "goes through qk_norm with 1.q_norm of linear with 1.qkv, where the forward pass had rope"},
        {Mistake::WrongInput, "1.down of swiglu, where the forward pass had linear with 1.down of layernorm"},
        {Mistake::Unused, "no gradient to spare"},
        {Mistake::Unset, "an activation that no op has written"}};
    for (const auto& [mistake, words] : cases) {
        Unusual network(mistake);
        try {
            activation_bytes(network, {1, 4, Recompute::Gelu, {}}, false);
            ADD_FAILURE() << "no error says " << words;
        } catch (const Error& error) {
            EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
        }
    }
}

}  // namespace
}  // namespace llmc
