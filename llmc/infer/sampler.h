// Text drawn from a model.
#pragma once
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/random/xorshift.h"
#include "llmc/tokenizer/tokenizer.h"

namespace llmc {

// A "coin" is llm.c's word for one uniform draw from [0, 1).
class Coins {
public:
    explicit Coins(uint64_t seed) : generator_{seed} {}
    float next() { return float(generator_.next() >> 8) * 0x1p-24F; }

private:
    Xorshift generator_;
};

struct SamplingRule {
    float temperature = 1;         // 0 is greedy
    int64_t top_k = 0;             // 0 is all
    double top_p = 1;              // applied after top_k
    float repetition_penalty = 1;  // applied first, by a Sequence
};

// The token in whose share of the probabilities the coin falls. Always a valid index, whatever the logits.
int32_t draw_token(const std::vector<float>& logits, float coin, const SamplingRule& rule = {});

// Turns a model's bytes into text that is safe to print. A character may span tokens, and shows once
// it is whole. Control characters are dropped, and what is not UTF-8 becomes U+FFFD.
class PrintableText {
public:
    std::string add(std::string_view bytes);

private:
    std::string pending_;
};

// The V logits for the token after `tokens`, which follow `past` tokens of earlier calls.
// With a past, there is one new token.
using NextLogits = std::function<std::vector<float>(const std::vector<int32_t>& tokens, int64_t past)>;

// A prompt and the tokens drawn after it. The model sees `window` of them at most.
class Sequence {
public:
    Sequence(const std::vector<int32_t>& prompt, int64_t window, const SamplingRule& rule, uint64_t seed);

    const std::vector<int32_t>& context() const { return context_; }
    bool is_cached() const { return cached_; }  // all of the context but its last token

    // Takes the logits after the context.
    int32_t draw(std::vector<float> logits);

private:
    int64_t window_;
    std::vector<int32_t> context_;
    std::set<int32_t> seen_;
    bool cached_ = false;
    SamplingRule rule_;
    Coins coins_;
};

// Draws one sequence's tokens, one after another.
class Sampler {
public:
    Sampler(NextLogits next_logits, const std::vector<int32_t>& prompt, int64_t window, const SamplingRule& rule,
            uint64_t seed)
        : next_logits_(std::move(next_logits)), sequence_(prompt, window, rule, seed) {}
    int32_t next();

private:
    NextLogits next_logits_;
    Sequence sequence_;
};

constexpr uint64_t kSampleSeed = 1337;

// Prints `length` - 1 tokens in llm.c's frame.
void print_sample(const NextLogits& next_logits, const Tokenizer& tokenizer, int64_t length, int64_t window);

}  // namespace llmc
