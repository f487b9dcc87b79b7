#include "llmc/model/memory_plan.h"

#include "llmc/base/error.h"
#include "llmc/base/host.h"

namespace llmc {

MemoryBudget::MemoryBudget(Planner planner, int64_t available, int64_t sequences_per_step, bool can_be_lean)
    : planner_(std::move(planner)),
      available_(available),
      sequences_per_step_(sequences_per_step),
      can_be_lean_(can_be_lean) {}

int64_t MemoryBudget::largest_batch(RunShape shape, int64_t limit) const {
    int64_t fitting = 0;
    for (int64_t too_large = limit + 1; fitting + 1 < too_large;) {
        shape.B = (fitting + too_large) / 2;
        (fits(shape) ? fitting : too_large) = shape.B;
    }
    // Workspace does not grow evenly with B, so a smaller divisor is checked too.
    for (shape.B = fitting; shape.B > 0 && (sequences_per_step_ % shape.B != 0 || !fits(shape));) shape.B--;
    return shape.B;
}

// Prefers what changes the run least: a smaller micro-batch, then more recomputation, then lean state.
std::optional<std::string> MemoryBudget::flags_that_fit(const RunShape& wanted) const {
    const int64_t sequences = sequences_per_step_ > 0 ? sequences_per_step_ : wanted.B;
    const MemoryBudget same_step(planner_, available_, sequences, can_be_lean_);
    for (const StateFormat state : {wanted.state, can_be_lean_ ? StateFormat::lean() : wanted.state}) {
        for (int level = int(wanted.recompute); level <= int(Recompute::Blocks); level++) {
            const int64_t B = same_step.largest_batch(
                {wanted.B, wanted.T, Recompute(level), state, wanted.trains, wanted.window}, wanted.B);
            if (B == 0) continue;
            return strprintf("-b %ld -d %ld -r %d%s", B, sequences * wanted.T, level,
                             state.is_lean() ? " --state lean" : "");
        }
    }
    return std::nullopt;
}

void MemoryBudget::require(const RunShape& shape) const {
    if (fits(shape)) return;
    std::string remedy;
    if (!shape.trains) {
        remedy = "lower -t or, for eval, -b; or choose a smaller model";
    } else if (const auto flags = flags_that_fit(shape)) {
        remedy = "these flags fit, with the same tokens a step: " + *flags;
    } else {
        const RunShape least{
            1,           shape.T, Recompute::Blocks, can_be_lean_ ? StateFormat::lean() : shape.state, shape.trains,
            shape.window};
        remedy = strprintf("no flags fit: even -b 1 -r 3%s needs %s; choose a smaller model (-e) or -t",
                           can_be_lean_ ? " --state lean" : "", format_bytes(planner_(least).total()).c_str());
    }
    fail("this run needs %s of memory, and %s is free; %s", format_bytes(planner_(shape).total()).c_str(),
         format_bytes(available_).c_str(), remedy.c_str());
}

std::string MemoryBudget::report(const RunShape& shape) const {
    const MemoryPlan plan = planner_(shape);
    const std::pair<const char*, int64_t> rows[] = {{"weights", plan.weights},     {"gradients", plan.gradients},
                                                    {"optimizer", plan.optimizer}, {"activations", plan.activations},
                                                    {"workspace", plan.workspace}, {"total", plan.total()},
                                                    {"available", available_}};
    std::string text = "memory plan:\n";
    for (const auto& [name, bytes] : rows) text += strprintf("  %-12s %12s\n", name, format_bytes(bytes).c_str());
    return text + strprintf("  %-12s %12ld\n", "largest -b", largest_batch(shape, kMaxMicroBatchTokens / shape.T));
}

}  // namespace llmc
