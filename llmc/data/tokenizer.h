// From token ids to the bytes that they stand for.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

namespace llmc {

class Tokenizer {
public:
    static constexpr const char* kDefaultPath = "gpt2_tokenizer.bin";

    // A file that the user named must be good. Without one, a byte-level model needs none, and
    // any other takes the default file if that is usable, or else shows ids.
    static Tokenizer for_model(const std::string& path, int64_t V);

    size_t size() const { return tokens_.size(); }
    int32_t end_of_text() const { return end_of_text_; }

    // An id without known bytes gives its decimal digits and a space.
    std::string decode(int32_t token) const;

private:
    static Tokenizer from_file(const std::string& path, int64_t V);

    std::vector<std::string> tokens_;
    int32_t end_of_text_ = 0;
};

}  // namespace llmc
