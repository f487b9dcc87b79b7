// What a model adds to a prompt, and when that ends.
#pragma once
#include "llmc/data/loader.h"
#include "llmc/infer/sampler.h"

namespace llmc {

struct StopRule {
    const Tokenizer& tokenizer;
    std::function<bool(int32_t)> is_stop_token;
    std::vector<std::string> strings;
};

class Completion {
public:
    Completion(StopRule rule, const std::vector<int32_t>& prompt, int64_t most_tokens);

    // Returns the bytes that the token adds. A stop token is dropped. As in transformers, the token that completes a
    // stop string is kept whole, and that string may have begun in the prompt.
    std::string add(int32_t token);

    bool stopped() const { return stopped_; }
    bool ended() const { return stopped_ || tokens_ == most_tokens_; }
    int64_t tokens() const { return tokens_; }
    std::string text() const { return text_.substr(prompt_bytes_); }

private:
    StopRule rule_;
    std::string text_;  // after as much of the prompt as a stop string can reach
    size_t prompt_bytes_ = 0;
    int64_t tokens_ = 0, most_tokens_;
    bool stopped_ = false;
};

// A model with a cache of several sequences. The two functions are Replica's.
struct BatchedModel {
    int64_t sequences;
    std::function<std::vector<float>(const std::vector<int32_t>& prompt, int64_t sequence)> prompt_logits;
    std::function<std::vector<float>(const Batch&)> step_logits;
};

struct Generation {
    Sequence sequence;
    Completion completion;
};

// Runs start(0) ... start(count - 1) to their ends, each in the next free sequence, and hands them to `finish` as they
// end.
void generate_in_batches(const BatchedModel& model, int64_t count, const std::function<Generation(int64_t)>& start,
                         const std::function<void(int64_t, const Completion&)>& finish);

}  // namespace llmc
