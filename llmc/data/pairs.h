// Preference pairs: two answers to one prompt, of which the first is the better.
#pragma once
#include <cstdint>
#include <numeric>
#include <vector>

namespace llmc {

// Of each whole answer: the sum over its tokens.
struct LogProbabilities {
    float chosen = 0, rejected = 0;
};

// Two neighbouring records of one row. Each has its own copy of the prompt.
struct Pair {
    int64_t begin, middle, end;  // among the batch's inputs; the rejected record begins in the middle
    uint64_t key;                // the checksum of their words, which is part of the checkpoint format
    LogProbabilities reference{};

    // From the cross-entropy at each of the batch's inputs.
    LogProbabilities log_probabilities(const std::vector<float>& losses) const {
        const float* at = losses.data();
        return {float(-std::accumulate(at + begin, at + middle, 0.0)),
                float(-std::accumulate(at + middle, at + end, 0.0))};
    }
};

// What the reference model made of a run's pairs. With these, that model is never needed again.
struct ReferenceScores {
    struct Entry {
        uint64_t key;
        LogProbabilities scores;
    };

    int64_t step = 0;            // the reference is the run's own model after this many steps
    std::vector<Entry> entries;  // by ascending key; none without --dpo
};

}  // namespace llmc
