// The contents of a tokenizer file, in one form for llm.c's gpt2_tokenizer.bin and Hugging Face's tokenizer.json.
#pragma once
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "llmc/base/file.h"
#include "llmc/tokenizer/normalizer.h"
#include "llmc/tokenizer/settings.h"

namespace llmc {

// GPT-2's word splitting. White space is spelled out, since regex libraries disagree about \s.
constexpr const char* kGpt2Pattern = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\t-\r\x{85}\p{Z}\p{L}\p{N}]+|)"
                                     R"([\t-\r\x{85}\p{Z}]+(?![^\t-\r\x{85}\p{Z}])|[\t-\r\x{85}\p{Z}]+)";

struct Vocabulary {
    enum class Role : uint8_t {
        Ordinary,
        Literal,  // an added token, matched in the text before it is split into words
        Special,  // no text encodes to it, unless the user asks for that
    };
    enum class Prefix : uint8_t { Never, First, Always };  // which stretches between added tokens get a space first
    using Merge = std::pair<int32_t, int32_t>;

    std::vector<std::string> tokens;  // the bytes of each id; empty for an id that is not used
    std::vector<Role> roles;
    int32_t end_of_text = 0;
    std::optional<int32_t> bos;  // what the model's own tokenizer puts before a text
    std::set<int32_t> stops;     // besides the end of text

    std::optional<NormalForm> normal_form;
    std::set<int32_t> normalized_tokens;  // the added ones that are matched after it, and after all the others
    std::vector<std::string> patterns;    // regexes that split the text into words, applied one after another
    // By rank. Without them, any pair that forms a token merges, the lowest id first.
    std::optional<std::vector<Merge>> merges;
    std::vector<std::string> pieces;  // with merges, the bytes of each id that they know, which an added token may hide
    bool whole_words_first = false;   // a word that is a token is not built from merges
    bool bytes_only = false;          // each byte is its own token, and nothing merges
    Prefix prefix_space = Prefix::Never;  // unless it has one
    bool text_as_it_is = false;

    // SentencePiece's kind merges characters, and spells one that it lacks with these ids of the 256 bytes. Its files
    // write a space as U+2581, which is a space here.
    std::vector<int32_t> byte_fallback;
    bool normalizer_adds_space = false, normalizer_marks_spaces = false, splits_mark_spaces = false;

    std::set<int32_t> affects_neighbours;  // the added tokens that a text cannot simply be cut at
    std::string cannot_encode;             // a feature that the encoder lacks; decoding still works
    std::string cannot_encode_special;     // the same, if only special tokens use it
};

Vocabulary read_bin_vocabulary(const File& file);
Vocabulary read_json_vocabulary(const File& file, const TokenizerSettings& settings);

std::string with_plain_spaces(std::string_view text);  // for each U+2581

}  // namespace llmc
