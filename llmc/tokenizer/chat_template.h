// From messages to the ids that transformers' apply_chat_template gives.
#pragma once
#include "llmc/tokenizer/tokenizer.h"

namespace llmc {

struct ChatMessage {
    std::string role, content;
};

// The model's own template, or else ours, which `gpt2tool prepare` trains on.
class ChatTemplate {
public:
    explicit ChatTemplate(Tokenizer& tokenizer);

    // With `asks`, the ids end where the assistant's answer begins. A special token's name in a message stays text,
    // unless the tokenizer was made with --special-tokens.
    std::vector<int32_t> encode(const std::vector<ChatMessage>& messages, bool asks = true);

    // The tokenizer's stop tokens, and the one that this template ends an answer with.
    bool stops_at(int32_t token) const { return token == end_of_turn_ || tokenizer_.is_stop(token); }

private:
    std::string render(const std::vector<ChatMessage>& messages, bool asks);
    std::string escaped(std::string_view text);
    std::string unescaped(std::string_view text) const;
    int32_t find_end_of_turn();

    Tokenizer& tokenizer_;
    std::map<std::string, int32_t, std::less<>> special_ids_;
    Pattern special_names_;
    int32_t end_of_turn_ = -1;
};

}  // namespace llmc
