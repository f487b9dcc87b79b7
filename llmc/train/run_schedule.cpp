#include "llmc/train/run_schedule.h"

namespace llmc {
namespace {

constexpr int64_t kStepsForEachOfWarmup = 20;
constexpr double kLongestRun = 2e9;

int64_t steps_of(const RunConfig& run, int64_t tokens) {
    const Options& o = run.options;
    if (o.steps >= 0) return o.steps;
    const double epochs = o.epochs.value_or(1),
                 steps = std::round(epochs * double(tokens)) / double(run.tokens_per_step);
    if (steps > kLongestRun)
        fail_usage("--epochs {:g} is {:.3g} steps, and the limit is {:g}; give fewer", epochs, steps, kLongestRun);
    if (steps >= 1) return int64_t(steps);
    fail("one epoch is {} tokens, {}less than a step of {}; set the steps with -x, or lower -d", tokens,
         epochs == 1 ? "" : fmt::format("so --epochs {:g} is ", epochs), run.tokens_per_step);
}

Schedule schedule_of(const Options& o, int64_t steps) {
    return {o.schedule,
            float(o.learning_rate),
            float(o.final_fraction),
            o.warmup < 0 ? ceil_div(steps, kStepsForEachOfWarmup) : o.warmup,
            steps,
            o.cooldown.value_or(kDefaultCooldown)};
}

}  // namespace

Schedule make_schedule(const RunConfig& run, const Options& recorded, int64_t tokens) {
    const Options& o = run.options;
    const int64_t steps = steps_of(run, tokens);
    Schedule schedule = schedule_of(o, steps);
    if (!run.resumed) return schedule;

    // llm.c and version 0.1.0 gave -k constant no warm-up. Their runs go on without one until -k or -u changes.
    const RunRecord& record = run.resumed->state.record;
    const bool from_llmc = run.resumed->state.from_llmc;
    Schedule before = from_llmc ? schedule : schedule_of(recorded, recorded.steps);
    if (before.kind == Schedule::Kind::Constant && !record.warms_up) {
        if (schedule.kind == before.kind && schedule.warmup_steps == before.warmup_steps) schedule.warmup_steps = 0;
        before.warmup_steps = 0;
    }
    if (record.step == 0 || record.step >= steps) return schedule;
    if (const float last = before.rate(record.step - 1);
        std::abs(schedule.rate(record.step - 1) - last) > 0.01F * last) {
        notice(
            "the schedule has changed, so the learning rate jumps from {:.2e} to {:.2e} at step {}; a -k wsd run "
            "can be extended without a jump from before its cooldown",
            last, schedule.rate(record.step), record.step + 1);
    }
    return schedule;
}

}  // namespace llmc
