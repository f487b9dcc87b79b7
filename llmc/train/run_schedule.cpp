#include "llmc/train/run_schedule.h"

namespace llmc {
namespace {

Schedule schedule_of(const Options& o, int64_t steps) {
    return {o.schedule,
            float(o.learning_rate),
            float(o.final_fraction),
            o.warmup,
            steps,
            o.cooldown.value_or(kDefaultCooldown)};
}

}  // namespace

Schedule make_schedule(const RunConfig& run, const Options& recorded, int64_t tokens) {
    const Options& o = run.options;
    const int64_t steps = o.steps >= 0 ? o.steps : tokens / run.tokens_per_step;
    if (steps == 0 && o.steps < 0)
        fail("one epoch is {} tokens, less than a step of {}; set the steps with -x, or lower -d", tokens,
             run.tokens_per_step);
    if (o.schedule == Schedule::Kind::Constant && (o.warmup > 0 || o.final_fraction != 1))
        notice("-k constant ignores -u and -q; for a warm-up and then a level rate, use -k cosine -q 1");
    if (o.cooldown && o.schedule != Schedule::Kind::WarmupStableDecay) notice("--cooldown applies to -k wsd only");

    const Schedule schedule = schedule_of(o, steps);
    if (const RunRecord* record = run.resumed && !run.resumed->state.from_llmc ? &run.resumed->state.record : nullptr;
        record && record->step > 0 && record->step < steps) {
        const float before = schedule_of(recorded, recorded.steps).rate(record->step - 1);
        if (std::abs(schedule.rate(record->step - 1) - before) > 0.01F * before) {
            notice(
                "the schedule has changed, so the learning rate jumps from {:.2e} to {:.2e} at step {}; a -k wsd run "
                "can be extended without a jump from before its cooldown",
                before, schedule.rate(record->step), record->step + 1);
        }
    }
    return schedule;
}

}  // namespace llmc
