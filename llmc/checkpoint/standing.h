// What a checkpoint's DONE file says of the run up to its step, as a line of JSON. gpt2tool reads it too.
#pragma once
#include <cstdint>
#include <optional>
#include <string>

namespace llmc {

struct ValidatedStep {
    int64_t step;
    double loss;
};

struct Standing {
    std::optional<ValidatedStep> best;  // whether or not that step was saved
    std::string validation;             // a digest of the rows that are validated on
    int64_t since = 0;                  // the step from which they have been the same. Earlier losses do not compare
    bool only_for_its_loss = false;     // --keep-best saved this checkpoint, and removes it once it is beaten

    std::string text() const;
};

// Nothing if the file is missing or has none, as with those of llm.c and of version 0.1.0, which are empty.
std::optional<Standing> read_standing(const std::string& path);

}  // namespace llmc
