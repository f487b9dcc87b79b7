// The noise that rounds updated weights to BF16. It is the noise of llm.c on one GPU with one micro-batch a step, here
// at any -b and on any ranks. Early training magnifies small differences: with other noise, the losses of GPT-2 124M
// can be 0.1 from llm.c's by the ninth step.
#pragma once
#include <vector>

#include "llmc/random/rounding.h"
#include "llmc/random/xorshift.h"

namespace llmc {

// Of one tensor, in one step.
struct WeightNoise {
    // From each multiple of this within a tensor, so many elements have consecutive positions.
    static constexpr int64_t kRun = 512;

    uint32_t seed = 0, layer = 0;
    int64_t first_index = 0;  // the global index of the tensor's first element

    LLMC_HOST_DEVICE uint32_t position(int64_t index) const {
        const auto j = uint64_t(index - first_index), within_run = j % kRun;
        return uint32_t(within_run + 198491317 * (j - within_run + layer) + (j >> 32));
    }

    // The hash is Squirrel Eiserloh's SquirrelNoise5. llm.c rounds up where the dropped bits exceed it, which is where
    // adding its complement carries.
    LLMC_HOST_DEVICE uint16_t at(uint32_t position) const {
        const auto fold = [](uint32_t x, int shift) { return x ^ (x >> shift); };
        uint32_t x = fold(position * 0xd2a80a3f + seed, 9);
        x = fold(x + 0xa884f197, 11);
        x = fold(x * 0x6c736f4b, 13);
        x = fold(x + 0xb79f3abb, 15);
        return uint16_t(~fold(x * 0x1b56c4f5, 17));
    }
};

// The key of a step's update is the state that llm.c's generator has by then. It draws once in a backward pass, and
// once for each kind of tensor in an update. llm.c has no --seed, and the default of 42 leaves its start as it is.
inline RoundingKey update_key(uint64_t seed, int64_t step, int64_t tensor_kinds) {
    Xorshift generator{13371337 ^ mix64(seed ^ 42)};
    generator.skip(step * (1 + tensor_kinds) + 1);
    return {generator.state};
}

inline std::vector<uint32_t> weight_noise_seeds(RoundingKey update, int64_t tensor_kinds) {
    Xorshift generator{update.value};
    std::vector<uint32_t> seeds(tensor_kinds);
    for (uint32_t& seed : seeds) seed = generator.next();
    return seeds;
}

}  // namespace llmc
