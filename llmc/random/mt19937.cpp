#include "llmc/random/mt19937.h"

#include <algorithm>

namespace llmc {
namespace {

constexpr int kWords = Mt19937::kWords, kLag = 397;

LLMC_INLINE uint32_t twist(uint32_t upper, uint32_t lower) {
    return (((upper & 0x80000000) | (lower & 0x7fffffff)) >> 1) ^ (-(lower & 1) & 0x9908b0df);
}

// Replaces the window by the 624 words that follow it.
LLMC_VECTORIZED void advance(uint32_t* w) {
    for (int i = 0; i < kWords - kLag; i++) w[i] = w[i + kLag] ^ twist(w[i], w[i + 1]);
    for (int i = kWords - kLag; i < kWords - 1; i++) w[i] = w[i + kLag - kWords] ^ twist(w[i], w[i + 1]);
    w[kWords - 1] = w[kLag - 1] ^ twist(w[kWords - 1], w[0]);
}

}  // namespace

Mt19937::Mt19937(uint32_t seed) {
    window_[0] = seed;
    for (int i = 1; i < kWords; i++) window_[i] = 1812433253 * (window_[i - 1] ^ (window_[i - 1] >> 30)) + i;
}

void Mt19937::fill_untempered(uint32_t* words, int64_t count) {
    while (count > 0) {
        if (used_ == kWords) {
            advance(window_.data());
            used_ = 0;
        }
        const int taken = int(std::min<int64_t>(count, kWords - used_));
        words = std::copy_n(window_.data() + used_, taken, words);
        used_ += taken;
        count -= taken;
    }
}

void shuffle(std::vector<uint32_t>& items, Mt19937& rng) {
    for (size_t size = items.size(); size > 1; size--) std::swap(items[size - 1], items[rng.next() % size]);
}

}  // namespace llmc
