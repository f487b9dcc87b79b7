// xorshift64*, from which llm.c draws its samples and the seeds of its rounding.
#pragma once
#include <cstdint>

namespace llmc {

struct Xorshift {
    uint64_t state;

    uint32_t next() {
        state ^= state >> 12;
        state ^= state << 25;
        state ^= state >> 27;
        return uint32_t((state * 0x2545f4914f6cdd1d) >> 32);
    }

    // As many calls of next() would, in a time that grows with the number's length.
    void skip(uint64_t draws);
};

}  // namespace llmc
