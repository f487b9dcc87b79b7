// The 32-bit Mersenne Twister that llm.c and PyTorch use. Unlike std::mt19937, it fills
// arrays at vector speed and can start anywhere in its stream.
#pragma once
#include <array>
#include <cstdint>
#include <vector>

#include "llmc/base/simd.h"

namespace llmc {

class Mt19937 {
public:
    static constexpr int kWords = 624;
    using Window = std::array<uint32_t, kWords>;  // consecutive outputs, before tempering

    explicit Mt19937(uint32_t seed);
    explicit Mt19937(const Window& upcoming) : window_(upcoming), used_(0) {}

    uint32_t next() {
        uint32_t word = 0;
        fill_untempered(&word, 1);
        return temper(word);
    }

    // temper() turns each word into the output that next() would have given.
    void fill_untempered(uint32_t* words, int64_t count);

    static LLMC_INLINE uint32_t temper(uint32_t y) {
        y ^= y >> 11;
        y ^= (y << 7) & 0x9d2c5680;
        y ^= (y << 15) & 0xefc60000;
        return y ^ (y >> 18);
    }

private:
    alignas(64) Window window_{};
    int used_ = kWords;
};

// Fisher-Yates, with llm.c's draws.
void shuffle(std::vector<uint32_t>& items, Mt19937& rng);

}  // namespace llmc
