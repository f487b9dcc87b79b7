#include "llmc/train/schedule.h"

#include "llmc/base/error.h"

namespace llmc {

std::string Schedule::describe() const {
    if (steps > 0 && warmup_steps >= steps) return fmt::format("rises to {:g} by the last step", rate(steps - 1));
    std::string text =
        warmup_steps > 0 ? fmt::format("rises to {:g} by step {}", peak, warmup_steps) : fmt::format("{:g}", peak);
    std::string level = text + (warmup_steps > 0 ? ", and stays there" : " throughout");
    if (kind == Kind::Constant) return level;
    if (final_fraction == 1) return level + " (-q below 1 makes it fall)";
    const int64_t start = std::max(kind == Kind::WarmupStableDecay ? decay_start() : 0, warmup_steps);
    if (start >= steps) return level;
    if (start > warmup_steps) text += fmt::format("{} until step {}", warmup_steps > 0 ? ", stays there" : "", start);
    return text +
           fmt::format(", then {} to {:g} by step {}", final_fraction < 1 ? "falls" : "rises", rate(steps - 1), steps);
}

}  // namespace llmc
