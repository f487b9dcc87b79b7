#include "llmc/cli/idle_flags.h"

#include "llmc/cli/flags.h"

namespace llmc {
namespace {

void refuse_saving_without_folder(const Options& o) {
    const std::pair<const char*, bool> flags[] = {{"-n", o.save_every > 0},
                                                  {"-nk", o.keep > 0},
                                                  {"-nm", o.keep_every > 0},
                                                  {"--keep-best", o.keep_best > 0},
                                                  {"--save-minutes", o.save_minutes > 0},
                                                  {"--save-precision", o.save_precision != SavePrecision::Auto}};
    for (const auto& [name, given] : flags) {
        if (given)
            fail_usage("{0} is about checkpoints, and none is saved without -o; give -o DIR, or leave {0} out", name);
    }
    if (o.max_minutes > 0) notice("nothing will be saved without -o DIR");
}

// A restart repeats the run's first command, so -e itself is no mistake. The context and the vocabulary may have
// followed the data.
void refuse_other_model(const RunConfig& run) {
    if (!run.options.model || !is_descriptor(*run.options.model, run.story.sizes)) return;
    const ModelShape asked = parse_descriptor(*run.options.model, run.story.sizes), &has = run.layout.shape();
    if (asked.layers == has.layers && asked.channels == has.channels && asked.heads == has.heads &&
        asked.family == has.family)
        return;
    fail_usage("-e {} is not the checkpoint's model, which is {}; leave -e out to go on with that, or start a new run",
               *run.options.model, has.descriptor());
}

}  // namespace

void refuse_idle_flags(const RunConfig& run, const Options& recorded) {
    const Options& o = run.options;
    const auto is_new = [&](auto field) { return !run.resumed || o.*field != recorded.*field; };
    if (o.schedule == Schedule::Kind::Constant && o.final_fraction != 1 && is_new(&Options::final_fraction)) {
        fail_usage("-q {:g} asks for a rate that changes, and -k constant keeps it level; use -q 1, or another -k",
                   o.final_fraction);
    }
    if (o.cooldown && is_new(&Options::cooldown)) {
        if (o.schedule != Schedule::Kind::WarmupStableDecay)
            fail_usage("--cooldown belongs to -k wsd, and -k is {}; give -k wsd, or leave --cooldown out",
                       value_text(o.schedule));
        if (*o.cooldown > 0 && o.final_fraction == 1)
            fail_usage("--cooldown {:g} has nothing to do while -q is 1; give a lower -q, such as -q 0", *o.cooldown);
    }
    if (o.state == StateKind::Lean && run.precision == DType::FP32 && is_new(&Options::state))
        fail_usage(
            "--state lean needs a BF16 build, and this one is FP32; use train_gpt2cu or train_gpt2bf16, or leave it "
            "out");
    if (o.save_precision == SavePrecision::Fp32 && run.shape.state.master && run.sharding.stage() > 0 &&
        is_new(&Options::save_precision)) {
        fail_usage(
            "--save-precision fp32 writes the master weights, and with -z {} no rank has them all; use -z 0, or leave "
            "it out",
            run.sharding.stage());
    }
    if (o.output.empty() && !o.dry_run) refuse_saving_without_folder(o);
    if (run.resumed) refuse_other_model(run);
}

}  // namespace llmc
