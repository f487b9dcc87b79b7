// From text to token ids, by byte-pair encoding.
#pragma once
#include <memory>
#include <string_view>
#include <unordered_map>

#include "llmc/tokenizer/vocabulary.h"

namespace llmc {

class Encoder {
public:
    // Keeps a reference to the vocabulary. `origin` is for messages. With `special_tokens`, a special
    // token's name in a text becomes that token; without, it is ordinary text.
    Encoder(const Vocabulary& vocabulary, std::string origin, bool special_tokens);

    // Takes valid UTF-8. Without `at_start`, the text follows a special token.
    std::vector<int32_t> encode(std::string_view text, bool at_start);

private:
    struct AddedTokens {
        std::unordered_map<std::string, int32_t> ids;
        std::optional<Pattern> pattern;  // absent if a text can hold none
    };
    struct Merged {
        int32_t rank, id;
    };

    AddedTokens added_tokens(bool is_normalized);
    void around(AddedTokens& added, std::string_view text, const std::function<void(std::string_view)>& encode_rest);
    std::string normalized(std::string_view text);
    void require_known_characters(std::string_view text);
    void split(std::string_view text, size_t pattern);
    void encode_word(std::string_view word);
    std::vector<int32_t> merge_bytes(std::string_view word) const;
    std::optional<Merged> merge_of(int32_t left, int32_t right, std::string_view joined) const;

    const Vocabulary& vocabulary_;
    std::string origin_;
    bool special_tokens_;
    std::optional<Normalizer> normalizer_;
    AddedTokens before_normalizing_, after_normalizing_;
    std::unordered_map<std::string_view, int32_t> ids_;
    std::unordered_map<uint64_t, Merged> merges_;
    std::vector<Pattern> patterns_;
    std::optional<Pattern> unknown_characters_;
    std::unordered_map<std::string, std::vector<int32_t>> word_cache_;
    std::vector<int32_t> result_;
};

}  // namespace llmc
