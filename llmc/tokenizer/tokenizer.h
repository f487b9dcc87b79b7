// A model's tokenizer: where it is found, and text to and from ids.
#pragma once
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "llmc/tokenizer/encoder.h"

namespace llmc {

// A model with this vocabulary reads bytes; its last token ends a text.
constexpr int64_t kByteVocabulary = 257;

class Tokenizer {
public:
    static constexpr const char *kBinName = "gpt2_tokenizer.bin", *kJsonName = "tokenizer.json";

    // Loads `named_path`, a file or a folder, or fails. If that is empty, a byte-level model needs no file, and any
    // other takes the first that it finds in `folders`. If none is found or usable, the tokenizer can only print ids.
    // `special_tokens` is
    // --special-tokens.
    Tokenizer(const std::string& named_path, const std::vector<std::string>& folders, int64_t V,
              bool special_tokens = false);

    std::string describe() const { return vocabulary_->bytes_only ? "bytes" : path_.empty() ? "none" : path_; }
    const std::string& why_ids_only() const { return why_ids_only_; }  // empty if it knows its tokens
    size_t size() const { return vocabulary_->tokens.size(); }
    bool has_tokens_of(const Tokenizer& other) const { return vocabulary_->tokens == other.vocabulary_->tokens; }
    int32_t end_of_text() const { return vocabulary_->end_of_text; }
    bool is_stop(int32_t token) const { return token == end_of_text() || vocabulary_->stops.count(token) > 0; }

    // A document opens with this. If that is not the end of text, it closes with the end of text.
    int32_t document_start() const { return vocabulary_->bos.value_or(end_of_text()); }

    const Vocabulary& vocabulary() const { return *vocabulary_; }
    const TokenizerSettings& settings() const { return settings_; }
    bool takes_special_tokens() const { return special_tokens_; }

    // An id without known bytes gives its decimal digits and a space.
    std::string decode(int32_t token) const;

    // 0 for a special token, and NaN for an id without known bytes.
    double bytes_in(int32_t token) const;

    // Before any text is encoded: neither normalizes it, refuses a character nor heeds the files beside the tokenizer,
    // as version 0.1.0 did not.
    void take_text_as_it_is();

    // Adds no token. `what` names the text in an error. Without `at_start`, the text follows a special token.
    std::vector<int32_t> encode(std::string_view text, const std::string& what, bool at_start = true);

    // Never empty, and with exactly one BOS if the tokenizer has one. `marked` is ModelTraits::marks_prompts.
    std::vector<int32_t> encode_prompt(std::string_view text, const std::string& what, bool marked);

    // How often the end-of-text token's name is encoded as ordinary text, which is rarely meant, and the notice of it.
    int64_t count_spelled_end_of_text(std::string_view text) const;
    void warn_of_spelled_end_of_text(int64_t count, const std::string& what) const;

    // For the copy in a run's folder: each file's name and bytes. Empty without a file.
    const std::map<std::string, std::string>& files() const { return files_; }
    static std::vector<std::string> file_names();  // all that a tokenizer may have

private:
    void load(const std::string& path, int64_t V, bool with_settings = true);

    std::string path_, why_ids_only_;
    std::map<std::string, std::string> files_;
    TokenizerSettings settings_;
    bool special_tokens_;
    std::unique_ptr<Vocabulary> vocabulary_ = std::make_unique<Vocabulary>();
    std::unique_ptr<Encoder> encoder_;  // made when it is first needed
};

}  // namespace llmc
