// A model's tokenizer: where it is found, and text to and from ids.
#pragma once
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

    // Loads `named_path`, or fails. If that is empty, a byte-level model needs no file, and any other takes the first
    // that it finds in `folders`. If none is found or usable, the tokenizer can only print ids. `special_tokens` is
    // --special-tokens.
    Tokenizer(const std::string& named_path, const std::vector<std::string>& folders, int64_t V,
              bool special_tokens = false);

    std::string describe() const { return vocabulary_->bytes_only ? "bytes" : path_.empty() ? "none" : path_; }
    const std::string& why_ids_only() const { return why_ids_only_; }  // empty if it knows its tokens
    size_t size() const { return vocabulary_->tokens.size(); }
    bool has_tokens_of(const Tokenizer& other) const { return vocabulary_->tokens == other.vocabulary_->tokens; }
    int32_t end_of_text() const { return vocabulary_->end_of_text; }

    // An id without known bytes gives its decimal digits and a space.
    std::string decode(int32_t token) const;

    // 0 for a special token, and NaN for an id without known bytes.
    double bytes_in(int32_t token) const;

    // Before any text is encoded: neither normalizes it nor refuses a character, as version 0.1.0 did not.
    void take_text_as_it_is() { vocabulary_->text_as_it_is = true; }

    // `what` names the text in an error.
    std::vector<int32_t> encode(std::string_view text, const std::string& what);

    // How often the end-of-text token's name is encoded as ordinary text, which is rarely meant, and the notice of it.
    int64_t count_spelled_end_of_text(std::string_view text) const;
    void warn_of_spelled_end_of_text(int64_t count, const std::string& what) const;

    // For the copy in a run's folder: kBinName or kJsonName, and the file's bytes. Both are empty without a file.
    const std::string& file_name() const { return file_name_; }
    const std::string& file_content() const { return file_content_; }

private:
    void load(const std::string& path, int64_t V);

    std::string path_, file_name_, file_content_, why_ids_only_;
    bool special_tokens_;
    std::unique_ptr<Vocabulary> vocabulary_ = std::make_unique<Vocabulary>();
    std::unique_ptr<Encoder> encoder_;  // made when it is first needed
};

}  // namespace llmc
