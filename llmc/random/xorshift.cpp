#include "llmc/random/xorshift.h"

#include <array>

namespace llmc {
namespace {

// Shifts and XORs are linear in the bits. So any number of draws is known by what it makes of each single bit.
using Jump = std::array<uint64_t, 64>;

uint64_t jumped(uint64_t state, const Jump& jump) {
    uint64_t result = 0;
    for (int bit = 0; bit < 64; bit++) result ^= (state >> bit & 1) * jump[bit];
    return result;
}

// Entry n is the jump over 2^n draws.
std::array<Jump, 64> doubling_jumps() {
    std::array<Jump, 64> jumps{};
    for (int bit = 0; bit < 64; bit++) {
        Xorshift single{uint64_t{1} << bit};
        single.next();
        jumps[0][bit] = single.state;
    }
    for (int n = 1; n < 64; n++) {
        for (int bit = 0; bit < 64; bit++) jumps[n][bit] = jumped(jumps[n - 1][bit], jumps[n - 1]);
    }
    return jumps;
}

}  // namespace

void Xorshift::skip(uint64_t draws) {
    static const std::array<Jump, 64> jumps = doubling_jumps();
    for (int n = 0; n < 64; n++) {
        if (draws >> n & 1) state = jumped(state, jumps[n]);
    }
}

}  // namespace llmc
