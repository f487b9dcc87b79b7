// The 1024-byte header that opens every .bin file, and what a file is when it is not the kind expected.
#pragma once
#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "llmc/base/file.h"

namespace llmc {

using BinHeader = std::array<int32_t, 256>;
constexpr int64_t kHeaderBytes = sizeof(BinHeader);

// Word 0 of the header.
enum class Magic : int32_t {
    Model = 20240326,
    DebugState = 20240327,
    Tokenizer = 20240328,
    Shard = 20240520,
    HellaSwag = 20240522,
    LlmcState = 20240527,
    LlamaShard = 20240801,
    State = 20261225,
};

bool has_magic(const File& file, Magic magic);

// "a model file", "a Git LFS pointer ...": what the first bytes say, if they are those of a known kind.
std::optional<std::string> recognise(const File& file);

// The same for any file: "empty", "text", ...
std::string describe_kind(const File& file);

// Fails, with what the file is instead and `remedy`, unless it opens with a whole header of that kind.
BinHeader read_header(const File& file, Magic magic, const char* remedy);

// Fails unless the file is exactly as long as its header implies.
void check_file_size(const File& file, int64_t expected);

}  // namespace llmc
