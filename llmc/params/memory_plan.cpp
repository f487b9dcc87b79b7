#include "llmc/params/memory_plan.h"

#include <algorithm>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/base/host.h"

namespace llmc {
namespace {

// A step's time, in units of one token's arithmetic. The figures are ratios of memory traffic and FLOPs on an H100.
double estimated_time(const RunShape& shape, int64_t sequences) {
    constexpr double kRecomputed[] = {1, 1.03, 1.05, 1.3}, kForwardShare = 0.33, kTokensPerByteOnTheBus = 2048;
    // Whatever its size, a micro-batch reads all the weights, and reads and writes all the gradients.
    const double per_micro_batch = shape.fp8 == Fp8::EachProduct ? 768 : 512;
    double time = double(shape.B * shape.T) * kRecomputed[int(shape.recompute)] + per_micro_batch;
    // Offloaded gradients cross the bus beside the backward pass, and hold it up if that is quicker.
    if (shape.state.offload == Offload::All)
        time = std::max(time, kForwardShare * time + kTokensPerByteOnTheBus * double(size_of(shape.state.dtype)));
    return double(ceil_div(sequences, shape.B)) * time;
}

constexpr OpenChoices kAllOpen{0, true, true, true, true, true};

}  // namespace

bool MemoryBudget::fits(const RunShape& shape) const {
    const MemoryPlan plan = planner_(shape);
    return plan.total() <= limits_.device && plan.host <= limits_.host;
}

// In the order of preference: as little offloading as possible, and then full state before lean.
std::vector<StateFormat> MemoryBudget::formats(StateFormat wanted, const OpenChoices& open) const {
    std::vector<StateFormat> all;
    for (const Offload offload : {Offload::None, Offload::Optimizer, Offload::All}) {
        if (offload != wanted.offload && (!open.offload || limits_.host == 0)) continue;
        all.push_back({wanted.master, wanted.dtype, offload});
        if (open.lean && limits_.lean_flags && !wanted.is_lean()) all.push_back({false, DType::BF16, offload});
    }
    return all;
}

// Ranks that are forced to offload share the state, or each would move all of it over the bus.
std::vector<RunShape> MemoryBudget::with_each_stage(const RunShape& shape, const OpenChoices& open) const {
    if (!open.zero_stage || limits_.ranks == 1) return {shape};
    std::vector<RunShape> shapes;
    for (int64_t stage = open.offload && shape.state.offload != Offload::None ? 1 : 0; stage <= 2; stage++)
        shapes.emplace_back(shape).zero_stage = stage;
    return shapes;
}

// Lean state changes the numerics, and offloading costs time. So the search goes on to either only if the model is too
// large at any batch size. A -b that is merely too large is refused, with one that fits.
RunShape MemoryBudget::choose(const RunShape& wanted, const OpenChoices& open,
                              const std::optional<RunShape>& earlier) const {
    RunShape shape = wanted;
    for (const StateFormat format : formats(wanted.state, open)) {
        shape.state = format;
        if (earlier) {
            RunShape same = *earlier;
            same.state = format;
            if (fits(same)) return fastest(same, {});
        }
        const std::vector<RunShape> shapes = with_each_stage(shape, open);
        for (const int64_t most_tokens : {open.most_tokens, open.smaller_batch ? wanted.B * wanted.T : -1}) {
            for (size_t i = 0; most_tokens >= 0 && i < shapes.size(); i++) {
                if (const RunShape best = fastest(shapes[i], {most_tokens, open.recompute}); fits(best)) return best;
            }
        }
        const auto model_fits = [&](const RunShape& tried) { return fits(tried.with(1, Recompute::Blocks)); };
        if (const auto found = std::find_if(shapes.begin(), shapes.end(), model_fits); found != shapes.end())
            return fastest(*found, open);
    }
    return fastest(with_each_stage(shape, open).back(), open);
}

// Over B, -r and how FP8 weights are kept. If none fits, it is the smallest.
RunShape MemoryBudget::fastest(const RunShape& wanted, const OpenChoices& open) const {
    const int64_t rows = sequences(wanted);
    std::vector<RunShape> shapes;
    const auto add_with_batch = [&](int64_t B) {
        for (const Recompute level : {Recompute::Blocks, Recompute::Norms, Recompute::Gelu, Recompute::Nothing}) {
            for (const Fp8 fp8 : {Fp8::Off, Fp8::EachProduct, Fp8::EachStep}) {
                if ((!open.recompute && level != wanted.recompute) || (fp8 == Fp8::Off) != (wanted.fp8 == Fp8::Off))
                    continue;
                shapes.emplace_back(wanted.with(B, level)).fp8 = fp8;
            }
        }
    };
    add_with_batch(open.most_tokens > 0 ? 1 : wanted.B);
    for (int64_t B = 2; B <= std::min(rows, open.most_tokens / wanted.T); B++) {
        if (B == evened_batch(rows, B)) add_with_batch(B);
    }
    const RunShape smallest = shapes[0];
    if (!fits(smallest)) return smallest;
    std::stable_sort(shapes.begin(), shapes.end(), [&](const RunShape& a, const RunShape& b) {
        return estimated_time(a, rows) < estimated_time(b, rows);
    });
    return *std::find_if(shapes.begin(), shapes.end(), [&](const RunShape& shape) { return fits(shape); });
}

// The largest B up to `limit` that fits and divides the step, or 0.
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

// Prefers what changes the run least: a smaller micro-batch, then more recomputation, then another -z or format.
std::optional<RunShape> MemoryBudget::nearest_that_fits(const RunShape& wanted) const {
    const MemoryBudget same_step(planner_, limits_, sequences(wanted));
    std::vector<RunShape> shapes{wanted};
    for (const StateFormat format : formats(wanted.state, kAllOpen)) {
        RunShape shape = wanted;
        shape.state = format;
        for (const RunShape& staged : with_each_stage(shape, kAllOpen)) shapes.push_back(staged);
    }
    for (const RunShape& shape : shapes) {
        for (int level = int(wanted.recompute); level <= int(Recompute::Blocks); level++) {
            const int64_t B = same_step.largest_batch(shape.with(1, Recompute(level)), wanted.B);
            if (B > 0) return shape.with(B, Recompute(level));
        }
    }
    return std::nullopt;
}

// A flag at its default is left out, unless it must override the one in `wanted`.
std::string MemoryBudget::state_flags(const RunShape& shape, const RunShape& wanted) const {
    std::string flags = shape.state.is_lean() ? fmt::format(" {}", limits_.lean_flags) : "";
    if (shape.state.offload != Offload::None || wanted.state.offload != Offload::None)
        flags += fmt::format(" --offload {}", name_of(shape.state.offload));
    if (shape.zero_stage > 0 || wanted.zero_stage > 0) flags += fmt::format(" -z {}", shape.zero_stage);
    return flags;
}

void MemoryBudget::require(const RunShape& shape) const {
    if (fits(shape)) return;
    std::string remedy;
    if (!shape.trains) {
        remedy = "lower -t or, for eval and --prompts, -b; or choose a smaller model";
    } else if (const auto near = nearest_that_fits(shape)) {
        remedy =
            fmt::format("these flags fit, with the same tokens a step: -b {} -d {} -r {}{}", near->B,
                        sequences(shape) * limits_.ranks * shape.T, int(near->recompute), state_flags(*near, shape));
    } else {
        RunShape least = shape.with(1, Recompute::Blocks);
        least.state = formats(shape.state, kAllOpen).back();
        least = with_each_stage(least, kAllOpen).back();
        const MemoryPlan plan = planner_(least);
        remedy = fmt::format("no flags fit: even -b 1 -r 3{} needs {}", state_flags(least, least),
                             format_bytes(plan.total()));
        if (plan.host > limits_.host)
            remedy += fmt::format(", and {} of host memory, which has {}", format_bytes(plan.host),
                                  format_bytes(limits_.host));
        remedy += "; choose a smaller model (-e) or -t, or share the state among more ranks with -z 2";
    }
    const MemoryPlan plan = planner_(shape);
    if (plan.total() > limits_.device)
        fail("this run needs {} of memory, and {} is free; {}", format_bytes(plan.total()),
             format_bytes(limits_.device), remedy);
    fail("this run needs {} of host memory to offload to, and {} is free (see --host-memory); {}",
         format_bytes(plan.host), format_bytes(limits_.host), remedy);
}

std::string MemoryBudget::report(const RunShape& shape, const OpenChoices& open) const {
    RunShape largest = shape.with(0, open.recompute ? Recompute::Blocks : shape.recompute);
    if (shape.fp8 != Fp8::Off) largest.fp8 = Fp8::EachProduct;
    for (RunShape tried : with_each_stage(largest, open)) {
        tried.B = largest_batch(tried, kMaxMicroBatchTokens / shape.T);
        if (tried.B > largest.B) largest = tried;
    }
    const MemoryPlan plan = planner_(shape);
    const auto row = [](const char* name, int64_t bytes) {
        return fmt::format("  {:<12} {:>12}\n", name, format_bytes(bytes));
    };
    std::string text = "memory plan:\n" + row("weights", plan.weights) + row("gradients", plan.gradients) +
                       row("optimizer", plan.optimizer) + row("activations", plan.activations) +
                       row("workspace", plan.workspace) + row("total", plan.total()) +
                       row("available", limits_.device) + fmt::format("  {:<12} {:12}\n", "largest -b", largest.B);
    if (limits_.host > 0) text += "host memory:\n" + row("offloaded", plan.host) + row("limit", limits_.host);
    if (largest.B > 0) {
        text += fmt::format("the largest batch takes -b {} -r {}{}\n", largest.B, int(largest.recompute),
                            state_flags(largest, shape));
    }
    RunShape chosen = shape;
    if (!open.zero_stage) chosen.zero_stage = 0;  // the line names -z only if the trainer chose it
    return text + fmt::format("planned for -b {} -r {}{} on {} rank{}\n", shape.B, int(shape.recompute),
                              state_flags(chosen, chosen), limits_.ranks, limits_.ranks > 1 ? "s" : "");
}

}  // namespace llmc
