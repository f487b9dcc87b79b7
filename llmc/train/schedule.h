// The learning rate of each step. The arithmetic is llm.c's, in float.
#pragma once
#include <cmath>
#include <cstdint>
#include <string>

namespace llmc {

constexpr double kDefaultCooldown = 0.2;

struct Schedule {
    enum class Kind { Cosine, Linear, Constant, WarmupStableDecay };

    Kind kind = Kind::Cosine;
    float peak = 0, final_fraction = 1;
    int64_t warmup_steps = 0, steps = 0;
    double cooldown = kDefaultCooldown;

    int64_t decay_start() const { return cooldown == 0 ? steps : int64_t(float(1 - cooldown) * float(steps)); }

    // What rate() does over the run, in words. Steps count from 1, as they do on stdout.
    std::string describe() const;

    float rate(int64_t step) const {
        if (step < warmup_steps) return peak * (float(step + 1) / float(warmup_steps));
        if (kind == Kind::Constant) return peak;
        const float last = peak * final_fraction;
        const auto progress_from = [&](int64_t start) { return float(step - start) / float(steps - start); };
        if (kind == Kind::Linear) return peak - progress_from(warmup_steps) * (peak - last);
        if (kind == Kind::Cosine)
            return last + 0.5F * (1 + cosf(float(M_PI * progress_from(warmup_steps)))) * (peak - last);
        return step < decay_start() ? peak : last + (1 - sqrtf(progress_from(decay_start()))) * (peak - last);
    }
};

}  // namespace llmc
