// The learning rate of each step. The arithmetic is llm.c's, in float.
#pragma once
#include <cstdint>

namespace llmc {

struct Schedule {
    enum class Kind { Cosine, Linear, Constant, WarmupStableDecay };

    Kind kind = Kind::Cosine;
    float peak = 0, final_fraction = 1;
    int64_t warmup_steps = 0, steps = 0;

    float rate(int64_t step) const;
};

}  // namespace llmc
