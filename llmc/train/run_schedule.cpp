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
