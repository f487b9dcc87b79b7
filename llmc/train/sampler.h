// Text drawn from a model.
#pragma once
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/data/tokenizer.h"

namespace llmc {

// llm.c's coins: xorshift64*, 24 bits each, in [0, 1).
class Coins {
public:
    explicit Coins(uint64_t seed) : state_(seed) {}
    float next();

private:
    uint64_t state_;
};

// The token in whose share of softmax(logits) the coin falls. Always a valid index, whatever the logits.
int32_t draw_token(const std::vector<float>& logits, float coin);

// Turns a model's bytes into text that is safe to print. A character may span tokens, and shows once
// it is whole. Control characters are dropped, and what is not UTF-8 becomes U+FFFD.
class PrintableText {
public:
    std::string add(std::string_view bytes);

private:
    std::string pending_;
};

// The V logits for the token after `context`.
using NextLogits = std::function<std::vector<float>(const std::vector<int32_t>& context)>;

// Prints `length` - 1 tokens in llm.c's frame. The model sees the latest `window` of them at most.
void print_sample(const NextLogits& next_logits, const Tokenizer& tokenizer, int64_t length, int64_t window);

}  // namespace llmc
