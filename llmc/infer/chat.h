// A conversation in the model's chat template.
#pragma once
#include <optional>

#include "llmc/tokenizer/chat_template.h"

namespace llmc {

class Conversation {
public:
    // Without a system message, the template decides whether there is one.
    explicit Conversation(ChatTemplate& chat, const std::optional<std::string>& system = {}) : chat_(chat) {
        if (system) messages_.push_back({"system", *system});
        first_turn_ = messages_.size();
    }

    // Adds the user's turn, and returns the prompt for the answer. The oldest turns go if it has over `most` tokens.
    // All are rendered anew, since a template may write an answer differently once a question follows it.
    std::vector<int32_t> ask(const std::string& question, int64_t most) {
        messages_.push_back({"user", question});
        std::vector<int32_t> tokens = chat_.encode(messages_);
        for (; int64_t(tokens.size()) > most && messages_.size() > first_turn_ + 1; forgotten_turns_++) {
            const auto oldest = messages_.begin() + int64_t(first_turn_);
            messages_.erase(oldest, oldest + 2);
            tokens = chat_.encode(messages_);
        }
        return tokens;
    }

    // Takes valid UTF-8.
    void add_answer(const std::string& answer) { messages_.push_back({"assistant", answer}); }

    int64_t forgotten_turns() const { return forgotten_turns_; }

private:
    ChatTemplate& chat_;
    std::vector<ChatMessage> messages_;
    size_t first_turn_;
    int64_t forgotten_turns_ = 0;
};

}  // namespace llmc
