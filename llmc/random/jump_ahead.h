// Random access to one mt19937 stream, so that many threads draw exactly what one would.
#pragma once
#include <cstdint>
#include <vector>

#include "llmc/random/mt19937.h"

namespace llmc {

// Every bit of the untempered sequence obeys one linear recurrence p over GF(2). So with
// g = t^J mod p, word J + j is the XOR of the words i + j over the terms t^i of g.
class Mt19937Stream {
public:
    explicit Mt19937Stream(uint32_t seed);

    // The generator as it stands after `position` draws. Any thread may call this.
    Mt19937 at(uint64_t position) const;

private:
    std::vector<uint32_t> head_;  // the first words of the stream
};

}  // namespace llmc
