// A conversation in the template that `gpt2tool prepare` trains on:
//   <end-of-text>User: {question}\nAssistant: {answer}<end-of-text>User: ...
#pragma once
#include <algorithm>

#include "llmc/tokenizer/tokenizer.h"

namespace llmc {

class Conversation {
public:
    explicit Conversation(Tokenizer& tokenizer) : tokenizer_(tokenizer), tokens_{tokenizer.end_of_text()} {}

    static std::string trimmed(const std::string& text) {
        constexpr const char* kSpace = " \t\n\v\f\r";
        const size_t first = text.find_first_not_of(kSpace);
        return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
    }

    // Adds the user's turn, and returns the prompt for the answer. The oldest turns go if it has over `most` tokens.
    const std::vector<int32_t>& ask(const std::string& question, int64_t most) {
        const std::vector<int32_t> turn =
            tokenizer_.encode("User: " + trimmed(question) + "\nAssistant:", "the prompt");
        while (tokens_.size() > 1 && int64_t(tokens_.size() + turn.size()) > most) {
            tokens_.erase(tokens_.begin(), std::find(tokens_.begin() + 1, tokens_.end(), tokenizer_.end_of_text()));
            forgotten_turns_++;
        }
        tokens_.insert(tokens_.end(), turn.begin(), turn.end());
        return tokens_;
    }

    void add_answer(const std::vector<int32_t>& answer) {
        tokens_.insert(tokens_.end(), answer.begin(), answer.end());
        tokens_.push_back(tokenizer_.end_of_text());
    }

    int64_t forgotten_turns() const { return forgotten_turns_; }

private:
    Tokenizer& tokenizer_;
    std::vector<int32_t> tokens_;
    int64_t forgotten_turns_ = 0;
};

}  // namespace llmc
