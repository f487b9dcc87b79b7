#include "llmc/train/run_config.h"

#include <algorithm>
#include <cmath>

namespace llmc {
namespace {

constexpr int64_t kMostStepTokens = 2000000000;

StateFormat state_format(const Options& options, DType precision) {
    if (precision == DType::FP32) return {};
    if (options.state != StateKind::Lean) return {options.master_weights.value_or(true), DType::FP32};
    if (options.master_weights == true)
        fail_usage("--state lean keeps no master weights, and -w 1 asks for them; leave one of the two out");
    return StateFormat::lean();
}

RunShape run_shape(const Options& o, const ParameterLayout& layout, const ModelTraits& traits, DType precision) {
    const ModelShape& model = layout.shape();
    const int64_t B = o.command == Command::Generate ? 1 : o.batch.value_or(kDefaultBatch);
    const int64_t length = o.command == Command::Train ? model.context : traits.length(model);
    const int64_t T = o.seq_len.value_or(std::min(kDefaultSeqLen, length));
    if (T > model.context) fail_usage("-t {} is more than the model's context; use -t {} or less", T, model.context);
    if (T > length) notice("-t {} reaches past the {} positions that this model was trained on", T, length);
    if (B * T > kMaxMicroBatchTokens) {
        fail_usage(
            "-b {} -t {} is {} tokens in a micro-batch, and the limit is {}; lower -b, and use -d for a large batch", B,
            T, B * T, kMaxMicroBatchTokens);
    }
    if (o.command != Command::Train) return {B, T, Recompute::Blocks, {}, false};
    if (o.fp8 && precision != DType::BF16) {
        fail_usage(
            "--fp8 needs the BF16 GPU build (make train_gpt2cu) and compute capability 8.9 or later; use that, or "
            "--fp8=0");
    }
    if (o.fp8 && (model.channels % 16 != 0 || T % 16 != 0)) {
        fail_usage(
            "--fp8 needs the channels and -t to be multiples of 16, and they are {} and {}; change them, or use "
            "--fp8=0",
            model.channels, T);
    }
    for (const ParameterTensor& tensor : layout.tensors()) {
        if (!o.fp8 || !tensor.is_layer_matrix() || (tensor.rows % 16 == 0 && tensor.columns % 16 == 0)) continue;
        fail_usage("--fp8 needs sizes in multiples of 16, and {} is {} x {}; change them, or use --fp8=0",
                   tensor.name(), tensor.rows, tensor.columns);
    }
    RunShape shape{B, T, o.recompute.value_or(Recompute::Gelu), state_format(o, precision)};
    shape.window = o.sample_every > 0 ? std::min(T, o.sample_length) : 0;
    shape.fp8 = o.fp8 ? Fp8::EachProduct : Fp8::Off;
    return shape;
}

// A new run with -b keeps llm.c's rule, that -d is a whole number of micro-batches. Other runs only need whole rows.
int64_t step_tokens(const RunConfig& run) {
    const int64_t asked = run.options.total_batch, B = run.shape.B, T = run.shape.T, ranks = run.starting_ranks();
    if (asked < 0) {
        if (B * T * ranks <= kMostStepTokens) return B * T * ranks;
        fail_usage("-b {} -t {} on {} ranks is more than the limit of {} tokens a step; lower -b", B, T, ranks,
                   kMostStepTokens);
    }
    if (run.resumed || !run.options.batch) {
        if (asked % T == 0) return asked;
        fail_usage("-d {} is not a multiple of -t {}; use -d {}, or change -t", asked, T, round_up(asked, T));
    }
    if (asked % (B * T * ranks) == 0) return asked;
    fail_usage(
        "-d {} is not a multiple of the {} tokens in a micro-batch (-b {} times -t {}{}); use -d {}, change -b or -t, "
        "or leave -b out",
        asked, B * T * ranks, B, T, ranks > 1 ? fmt::format(" on {} ranks", ranks) : "",
        round_up(asked, B * T * ranks));
}

}  // namespace

RunConfig::RunConfig(Options asked, const Story& story, const Placement& placement, const Checkpoint* resumed)
    : options(std::move(asked)),
      story(story),
      placement(placement),
      resumed(resumed),
      start(starting_model(options, story, resumed)),
      sharding(layout, group.world(), options.zero_stage.value_or(0), options.optimizer == OptimizerKind::Muon),
      shape(run_shape(options, start.computed(), traits, build_precision())),
      tokens_per_step(step_tokens(*this)),
      save_precision(options.save_precision == SavePrecision::Fp32 ? DType::FP32 : DType::BF16),
      transfer{options.staging, int64_t(std::ceil(options.host_memory * kGiB)), placement.ranks_on_host} {
    shape.exact_gelu = traits.exact_gelu;
    if (options.save_precision == SavePrecision::Auto) save_precision = precision;
}

int64_t RunConfig::starting_ranks() const {
    if (!resumed) return group.size();
    return resumed->state.from_llmc ? resumed->state.ranks : resumed->state.record.order.ranks;
}

}  // namespace llmc
