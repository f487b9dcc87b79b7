// What `generate` does alike for one prompt and for a file of them.
#pragma once
#include "llmc/infer/completion.h"
#include "llmc/tokenizer/chat_template.h"
#include "llmc/train/run_config.h"

namespace llmc {

inline SamplingRule sampling_rule(const Options& o) {
    return {float(o.temperature), o.top_k, o.top_p, float(o.repetition_penalty)};
}

// `chat` is null for a bare prompt.
inline StopRule stop_rule(const Options& o, const Tokenizer& tokenizer, const ChatTemplate* chat) {
    const auto is_stop_token = [&o, &tokenizer, chat](int32_t token) {
        return !o.keep_going && (chat ? chat->stops_at(token) : tokenizer.is_stop(token));
    };
    return {tokenizer, is_stop_token, o.stop};
}

// An answer's first token brings a space, which is no part of it.
inline std::string without_first_space(const std::string& text) { return text.substr(starts_with(text, " ") ? 1 : 0); }

std::string prompt_too_long(int64_t length, int64_t T);

// Fails on NaN and infinity.
std::vector<float> finite_logits(std::vector<float> logits);

void print_generation_rate(int64_t tokens, double seconds);

void generate_for_file(RunConfig& run, Device& device, Tokenizer& tokenizer);

}  // namespace llmc
