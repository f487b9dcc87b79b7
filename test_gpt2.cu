// Tests of the whole model, on whichever back end this is built for. They need no files.
// The same program holds the tests of each op, from dev/test/ops.

#include <numeric>

#include "dev/test/ops/network_harness.h"
#include "dev/test/serial_init.h"
#include "dev/test/story.h"
#include "llmc/data/target_rows.h"

namespace llmc {
namespace {

// The mean loss in double precision.
double reference_loss(const ParameterLayout& layout, const Values& parameters, const Batch& batch,
                      const Dropout& dropout) {
    using namespace reference;
    const ModelShape& shape = layout.shape();
    const int64_t C = shape.channels, N = batch.B * batch.T;
    int64_t layer = 0;
    const auto p = [&](const std::string& name) {
        const auto tensor =
            std::find_if(layout.tensors().begin(), layout.tensors().end(), [&](const ParameterTensor& t) {
                return t.name() == name || t.name() == fmt::format("h.{}.{}", layer, name);
            });
        return Values(parameters.begin() + tensor->first_index,
                      parameters.begin() + tensor->first_index + tensor->values.size());
    };
    const Values wte = p("wte.weight"), wpe = p("wpe.weight");
    Values x(N * C);
    for (int64_t i = 0; i < N * C; i++) x[i] = wte[batch.inputs[i / C] * C + i % C] + wpe[i % (batch.T * C)];
    x = dropped(x, dropout.at(0), C);
    for (; layer < shape.layers; layer++) {
        Values h = layernorm(x, p("ln_1.weight"), p("ln_1.bias")).y;
        h = attention(linear(h, p("attn.c_attn.weight"), p("attn.c_attn.bias"), C), {}, batch.T, shape.heads,
                      C / shape.heads)
                .y;
        x = add(x, dropped(linear(h, p("attn.c_proj.weight"), p("attn.c_proj.bias"), C), dropout.at(1 + 2 * layer), C));
        h = layernorm(x, p("ln_2.weight"), p("ln_2.bias")).y;
        h = gelu(linear(h, p("mlp.c_fc.weight"), p("mlp.c_fc.bias"), C));
        x = add(x,
                dropped(linear(h, p("mlp.c_proj.weight"), p("mlp.c_proj.bias"), 4 * C), dropout.at(2 + 2 * layer), C));
    }
    const Values logits = linear(layernorm(x, p("ln_f.weight"), p("ln_f.bias")).y, wte, {}, C);
    return column_sums(cross_entropy(logits, batch.targets, shape.vocabulary, 1).losses, 1)[0] / double(N);
}

struct ModelTest : NetworkTest {
    std::unique_ptr<Trial> lively_model(const ParameterLayout& layout, const RunShape& shape, int gelu_fusion = -1) {
        return lively(network_of<GPT2>(layout.shape()), shape, gelu_fusion);
    }

    void check_finite_differences(Recompute level, const Dropout& dropout);
};

void ModelTest::check_finite_differences(Recompute level, const Dropout& dropout) {
    const ParameterLayout layout = gpt2_layout({2, 16, 2, 7, 11, 11});
    const auto model = lively_model(layout, {2, 5, level, {}});
    const Batch batch = random_batch(2, 5, 11);
    const Result got = gradient(*model, batch, dropout);
    Values parameters = in_file_order(device, layout, model->arrays().weights);
    // BF16 rounds some twenty times between the embedding and the loss, and as often on the way back.
    const double tolerance = kBf16 ? 10 * kRounding : 1e-5;
    EXPECT_NEAR(got.loss, reference_loss(layout, parameters, batch, dropout), tolerance / 2);
    EXPECT_EQ(std::abs(mean(model->losses(batch)) - got.loss) <= 1e-6, !dropout.is_on());

    for (const ParameterTensor& tensor : layout.tensors()) {
        Values ours, differences;
        const int64_t end = tensor.first_index + tensor.values.size(), stride = tensor.values.size() > 200 ? 7 : 1;
        for (int64_t i = tensor.first_index; i < end; i += stride) {
            const double kept = parameters[i], step = 1e-5;
            parameters[i] = kept + step;
            const double above = reference_loss(layout, parameters, batch, dropout);
            parameters[i] = kept - step;
            differences.push_back((above - reference_loss(layout, parameters, batch, dropout)) / (2 * step));
            parameters[i] = kept;
            ours.push_back(got.grads[i]);
        }
        EXPECT_TRUE(close(ours, differences, 0, tolerance * largest_magnitude(differences))) << tensor.name();
    }

    double squares = 0;
    for (const double g : got.grads) squares += g * g;
    EXPECT_NEAR(got.norm, std::sqrt(squares), 1e-5 * std::sqrt(squares));
}

TEST_F(ModelTest, BackwardMatchesFiniteDifferences) { check_finite_differences(Recompute::Gelu, {}); }

// Blocks are recomputed, so the forward pass must find its masks again too.
TEST_F(ModelTest, BackwardMatchesFiniteDifferencesWithDropout) {
    check_finite_differences(Recompute::Blocks, Dropout::of(0.25, RoundingKey().with(3), 0));
}

TEST_F(ModelTest, SkippingTheRowsWithoutATargetChangesNothing) {
    const ParameterLayout layout = gpt2_layout({1, 16, 2, 50, 11, 11});
    const auto model = lively_model(layout, {3, 50, Recompute::Gelu, {}});
    for (const size_t one_in : {3, 1000}) {
        Batch batch = random_batch(3, 50, 11);
        for (size_t n = 0; n < batch.targets.size(); n++) {
            if (n % one_in != 1) batch.targets[n] = Batch::kNoTarget;
        }
        const Result all_rows = gradient(*model, batch);
        const std::vector<float> all_losses = model->losses(batch);
        batch.masked = true;
        ASSERT_TRUE(TargetRows(batch).gathers);
        const Result skipping = gradient(*model, batch);
        const std::vector<float> losses = model->losses(batch);
        EXPECT_TRUE(close({losses.begin(), losses.end()}, {all_losses.begin(), all_losses.end()}, kRounding, 0));
        EXPECT_NEAR(skipping.loss, all_rows.loss, kRounding * all_rows.loss);
        EXPECT_LT(relative_error(skipping.grads, all_rows.grads), kRounding);
    }
}

// The gradients of a whole sequence come first, so that any which the shorter documents fail to overwrite would show.
TEST_F(ModelTest, PackedDocumentsHaveTheLossAndGradientThatTheyHaveAlone) {
    constexpr int64_t T = 70;
    const ParameterLayout layout = gpt2_layout({2, 16, 2, T, 11, 11});
    const std::vector<int64_t> lengths{5, 1, 40, 24};
    Batch packed = random_batch(1, T, 11), alone(int64_t(lengths.size()), T);
    const auto model = lively_model(layout, {1, T, Recompute::Blocks, {}});
    gradient(*model, packed);
    for (int64_t row = 0, n = 0; row < alone.B; row++) {
        for (int32_t t = 0; t < lengths[row]; t++, n++) {
            packed.positions[n] = t;
            alone.inputs[row * T + t] = packed.inputs[n];
            alone.targets[row * T + t] = packed.targets[n];
        }
    }
    const Result got = gradient(*model, packed);
    Result want = gradient(*model, alone);
    for (double& grad : want.grads) grad *= double(alone.B);
    EXPECT_NEAR(got.loss, want.loss * double(alone.B), kRounding * got.loss);
    EXPECT_LT(relative_error(got.grads, want.grads), 2 * kRounding);
    EXPECT_NEAR(mean(model->losses(packed)), got.loss, 1e-6);
}

// This one needs no reference model, so it still holds after the model is changed (docs/changing-the-model.md).
TEST_F(ModelTest, GradientPredictsTheLossOfAnyModel) {
    if (kBf16) GTEST_SKIP() << "finite differences of the model's own loss need FP32";
    check_gradient(network_of<GPT2>({2, 16, 2, 7, 11, 11}));
    for (const char* descriptor :
         {"llama:l2,c16,h2,kv1,f24,t7,v11,tied1,bias1,mlpbias1", "qwen3:l2,c16,h4,kv2,d8,f8,t7,v11"})
        check_gradient(network_of<Llama>(described(descriptor)));
}

TEST_F(ModelTest, RecomputationAndRerunsChangeNoBit) {
    const ParameterLayout layout = gpt2_layout({3, 72, 3, 40, 1003, 1024});
    const Batch batch = random_batch(3, 37, 1003);
    const Result kept = gradient(*lively_model(layout, {3, 37, Recompute::Nothing, {}}), batch);
    ASSERT_TRUE(std::isfinite(kept.loss));
    for (const Recompute level : {Recompute::Nothing, Recompute::Gelu, Recompute::Norms, Recompute::Blocks}) {
        const Result again = gradient(*lively_model(layout, {3, 37, level, {}}), batch);
        EXPECT_EQ(again.loss, kept.loss);
        EXPECT_TRUE(close(again.grads, kept.grads, 0, 0)) << int(level);
    }
}

// The large batch has its logits made in two parts.
TEST_F(ModelTest, MicroBatchesAddUpToOneLargeBatch) {
    constexpr int64_t B = 520, T = 32;
    const ParameterLayout layout = gpt2_layout({1, 8, 1, T, 11, 16});
    ASSERT_LT(Head::logits_shape(layout.shape(), B * T)[0], B * T);
    const Batch batch = random_batch(B, T, 11);
    const auto large = lively_model(layout, {B, T, Recompute::Gelu, {}});
    const Result whole = gradient(*large, batch);
    const Result parts = gradient(*lively_model(layout, {B / 4, T, Recompute::Gelu, {}}), batch);
    EXPECT_NEAR(parts.loss, whole.loss, 1e-4);
    EXPECT_NEAR(mean(large->losses(batch)), whole.loss, 1e-6);
    EXPECT_TRUE(close(parts.grads, whole.grads, 0, (kRounding / 4 + 2e-5) * largest_magnitude(whole.grads)));
}

// What an earlier step or a rehearsal has left in the gradients must not count.
TEST_F(ModelTest, EachStepBeginsItsOwnSums) {
    const ParameterLayout layout = gpt2_layout({2, 16, 2, 9, 11, 11});
    const auto model = lively_model(layout, {2, 5, Recompute::Gelu, {}});
    const Batch batch = random_batch(4, 5, 11);
    const Result first = gradient(*model, batch);
    model->tune();
    model->ops().use({});
    gradient(*model, random_batch(2, 5, 11));
    const Result again = gradient(*model, batch);
    EXPECT_EQ(again.loss, first.loss);
    EXPECT_TRUE(close(again.grads, first.grads, 0, 0));
}

// Over 128 micro-batches, each term is about the last place of a BF16 sum.
TEST_F(ModelTest, LongAccumulationKeepsSmallTermsInEitherState) {
    constexpr int64_t kMicroBatches = 128;
    const ParameterLayout layout = gpt2_layout({1, 8, 1, 2, 5, 8});
    const Batch one = random_batch(1, 2, 5);
    Batch repeated(kMicroBatches, 2);
    for (int64_t i = 0; i < 2 * kMicroBatches; i++) {
        repeated.inputs[i] = one.inputs[i % 2];
        repeated.targets[i] = one.targets[i % 2];
    }
    const auto full = lively_model(layout, {1, 2, Recompute::Nothing, {}});
    const Values want = gradient(*full, one).grads;
    EXPECT_LT(relative_error(gradient(*full, repeated).grads, want), 1e-5);
    if (!kBf16) return;
    // Stochastic rounding leaves a random walk of about 2^-9 sqrt(128), and no drift.
    const Values lean =
        gradient(*lively_model(layout, {1, 2, Recompute::Nothing, StateFormat::lean()}), repeated).grads;
    EXPECT_LT(relative_error(lean, want), 0.03);
    const double along = std::inner_product(lean.begin(), lean.end(), want.begin(), 0.0);
    EXPECT_NEAR(along / std::inner_product(want.begin(), want.end(), want.begin(), 0.0), 1, 0.01);
}

TEST_F(ModelTest, Fp8IsCloseToBf16AndTheSameAtEveryMemorySetting) {
    if (!has_fp8()) GTEST_SKIP() << "needs FP8 products";
    const ParameterLayout layout = gpt2_layout({2, 32, 2, 16, 11, 16});
    const Batch batch = random_batch(4, 16, 11);
    const auto run = [&](Recompute level, Fp8 fp8) {
        return gradient(*lively_model(layout, {2, 16, level, {}, true, 0, fp8}), batch);
    };
    const Result exact = run(Recompute::Nothing, Fp8::Off), kept = run(Recompute::Nothing, Fp8::EachStep);
    // An E5M2 rounding errs by 5% on average and an E4M3 one by 3%, and a gradient passes a dozen of each.
    EXPECT_GT(relative_error(kept.grads, exact.grads), 0.01);
    EXPECT_LT(relative_error(kept.grads, exact.grads), 0.3);
    for (const Recompute level : {Recompute::Gelu, Recompute::Norms, Recompute::Blocks}) {
        EXPECT_TRUE(close(run(level, Fp8::EachProduct).grads, kept.grads, 0, 0)) << int(level);
    }
}

TEST_F(ModelTest, CachedAndUncachedLogitsAgree) {
    const ParameterLayout layout = gpt2_layout({2, 24, 1, 20, 13, 128});
    const auto model = lively_model(layout, {1, 20, Recompute::Blocks, {}, false, 20});
    EXPECT_FALSE(model->arrays().grads || model->arrays().m || model->arrays().v || model->arrays().master);
    Batch batch = random_batch(1, 20, 13);
    const auto logits = [&](int64_t first, int64_t end) {
        const std::vector<float> values = model->next_logits({&batch.inputs[first], &batch.inputs[end - 1] + 1}, first);
        return Values(values.begin(), values.end());
    };
    std::vector<Values> cached{logits(0, 3)};
    for (int64_t t = 3; t < 20; t++) cached.push_back(logits(t, t + 1));
    for (int64_t t = 3; t <= 20; t++) EXPECT_TRUE(close(cached[t - 3], logits(0, t), 0, 16 * kRounding)) << t;

    std::fill_n(batch.targets.begin(), 19, Batch::kNoTarget);
    const Values parameters = in_file_order(device, layout, model->arrays().weights);
    EXPECT_NEAR(reference::cross_entropy(cached.back(), {batch.targets[19]}, 13, 1).losses[0],
                20 * reference_loss(layout, parameters, batch, {}), 10 * kRounding);
}

// V C and maxT C are not multiples of 16 in the first shape. In the second, the embedding is cut into pieces.
TEST_F(ModelTest, InitIsTheSerialStreamAtAnyStaging) {
    for (const char* descriptor :
         {"gpt2:l5,c72,h3,t37,v1003", "gpt2:l1,c8,h1,t3,v1048575", "gpt2:l1,c24,h1,t2,v350001"}) {
        SCOPED_TRACE(descriptor);
        const ParameterLayout layout = layout_named(descriptor);
        const auto build = [&](Staging staging) {
            return gpt2_build_from_descriptor(comm, layout, 42, kPrecision, {staging});
        };
        const DeviceBuffer bulk = build(Staging::Bulk), stream = build(Staging::Stream);
        EXPECT_TRUE(close(read(device, stream.as(kPrecision)), read(device, bulk.as(kPrecision)), 0, 0));
        const DeviceBuffer by_default = draw_weights(comm, layout, 42, kPrecision, {});
        EXPECT_TRUE(close(read(device, by_default.as(kPrecision)), read(device, bulk.as(kPrecision)), 0, 0));

        const Values got = in_file_order(device, layout, bulk.as(kPrecision));
        const std::vector<float> serial = serial_init(layout.shape(), 42);
        EXPECT_TRUE(close(got, {serial.begin(), serial.end()}, kBf16 ? kRounding : 0, 1e-7));
        size_t different = 0;
        for (size_t i = 0; i < got.size(); i++) {
            different += size_t(to_float(round_to<bf16>(float(got[i]))) != to_float(round_to<bf16>(serial[i])));
        }
        EXPECT_LE(double(different), 2e-4 * double(got.size()));
    }
}

}  // namespace
}  // namespace llmc
