// What a tokenizer file says, in one form for llm.c's gpt2_tokenizer.bin and Hugging Face's tokenizer.json.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "llmc/base/file.h"

namespace llmc {

// GPT-2's word splitting. White space is spelled out, since regex libraries disagree about \s.
constexpr const char* kGpt2Pattern = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\t-\r\x{85}\p{Z}\p{L}\p{N}]+|)"
                                     R"([\t-\r\x{85}\p{Z}]+(?![^\t-\r\x{85}\p{Z}])|[\t-\r\x{85}\p{Z}]+)";

struct Vocabulary {
    enum class Role : uint8_t {
        Ordinary,
        Literal,  // found in a text as it stands, before anything else
        Special,  // no text encodes to it
    };
    struct Merge {
        int32_t left, right;
    };

    std::vector<std::string> tokens;  // the bytes of each id; empty for an id that is not used
    std::vector<Role> roles;
    int32_t end_of_text = 0;

    std::vector<std::string> patterns;  // each cuts the pieces that the one before left
    std::optional<std::vector<Merge>>
        merges;                      // by rank; without them, any pair that is a token merges, lowest id first
    bool whole_words_first = false;  // a word that is a token is not built from merges
    bool prefix_space = false;
    bool normalizes = false;    // to Unicode's NFC, which we leave to the user
    std::string cannot_encode;  // a feature that the encoder lacks; decoding still works
};

Vocabulary read_bin_vocabulary(const File& file);
Vocabulary read_json_vocabulary(const File& file);

}  // namespace llmc
