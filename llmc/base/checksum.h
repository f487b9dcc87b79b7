// 64-bit XXH3, which runs at the speed of memory.
#pragma once
#include <cstdint>
#include <memory>

namespace llmc {

class Checksum {
public:
    Checksum();
    ~Checksum();

    Checksum& add(const void* data, int64_t bytes);
    uint64_t value() const;

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace llmc
