// 64-bit XXH3, which runs at the speed of memory.
#pragma once
#include <cstdint>
#include <memory>
#include <string>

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

// The checksum of a text, as 16 hexadecimal digits.
std::string digest(const std::string& text);

}  // namespace llmc
