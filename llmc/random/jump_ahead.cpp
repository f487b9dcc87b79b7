#include "llmc/random/jump_ahead.h"

#include <bitset>

namespace llmc {
namespace {

constexpr int kDegree = 19937;
constexpr int kLimbs = kDegree / 64 + 1;

// Bit i is the coefficient of t^i. There is room for a square.
using Polynomial = std::array<uint64_t, 2 * kLimbs + 1>;

// Berlekamp-Massey on the words' lowest bits.
LLMC_VECTORIZED void find_recurrence(std::vector<int>& terms, const std::vector<uint32_t>& words) {
    std::bitset<kDegree + 64> current{1}, previous{1}, recent;
    for (int n = 0, length = 0, gap = 1; n < 2 * kDegree; n++, gap++) {
        recent <<= 1;
        recent[0] = (words[n] & 1) != 0;
        if ((current & recent).count() % 2 == 0) continue;
        const auto before = current;
        current ^= previous << gap;
        if (2 * length > n) continue;
        length = n + 1 - length;
        previous = before;
        gap = 0;
    }
    for (int i = 1; i <= kDegree; i++) {
        if (current[i]) terms.push_back(kDegree - i);
    }
}

// Moves bit i to bit 2i, which over GF(2) is squaring.
uint64_t spread(uint32_t half) {
    uint64_t x = half;
    x = (x | x << 16) & 0x0000ffff0000ffff;
    x = (x | x << 8) & 0x00ff00ff00ff00ff;
    x = (x | x << 4) & 0x0f0f0f0f0f0f0f0f;
    x = (x | x << 2) & 0x3333333333333333;
    return (x | x << 1) & 0x5555555555555555;
}

// p is sparse and its second term lies more than 64 below its first, so a whole limb folds at once.
void reduce(Polynomial& a, const std::vector<int>& terms) {
    for (int limb = 2 * kLimbs - 1; limb >= kLimbs - 1; limb--) {
        const int low = limb == kLimbs - 1 ? kDegree % 64 : 0;
        const uint64_t top = a[limb] >> low;
        if (top == 0) continue;
        a[limb] ^= top << low;
        for (const int term : terms) {
            const int at = limb * 64 + low - kDegree + term;
            a[at / 64] ^= top << (at % 64);
            a[at / 64 + 1] ^= top >> 1 >> (63 - at % 64);
        }
    }
}

Polynomial power_of_t(uint64_t exponent, const std::vector<int>& terms) {
    Polynomial g{1};
    for (int bit = 63; bit >= 0; bit--) {
        const auto times_t = int(exponent >> bit & 1);
        for (int64_t limb = kLimbs - 1; limb >= 0; limb--) {
            const uint64_t bits = g[limb];
            g[2 * limb + 1] = spread(uint32_t(bits >> 32)) << times_t;
            g[2 * limb] = spread(uint32_t(bits)) << times_t;
        }
        reduce(g, terms);
    }
    return g;
}

LLMC_VECTORIZED void combine(Mt19937::Window& window, const Polynomial& g, const uint32_t* __restrict head) {
    for (int i = 0; i < kDegree; i++) {
        if ((g[i / 64] >> (i % 64) & 1) == 0) continue;
        for (int j = 0; j < Mt19937::kWords; j++) window[j] ^= head[i + j];
    }
}

}  // namespace

Mt19937Stream::Mt19937Stream(uint32_t seed) : head_(size_t{2} * kDegree) {
    Mt19937(seed).fill_untempered(head_.data(), int64_t(head_.size()));
    find_recurrence(terms_, head_);
}

Mt19937 Mt19937Stream::at(uint64_t position) const {
    Mt19937::Window window{};
    combine(window, power_of_t(position, terms_), head_.data());
    return Mt19937(window);
}

}  // namespace llmc
