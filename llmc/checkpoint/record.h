// What a checkpoint knows besides its arrays.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

#include "llmc/data/loader.h"
#include "llmc/params/traits.h"

namespace llmc {

// What the trainer chose by itself. Other choices would change the last digits, so a resume keeps these if it can.
struct AutoChoices {
    int64_t ranks = 0;  // 0 if nothing was recorded
    int64_t B = 0, recompute = 0, zero_stage = 0;
};

// What UpdateGuard remembers.
struct GuardHistory {
    static constexpr size_t kWindow = 128;

    std::vector<float> losses, norms;  // the latest finite ones
    int64_t non_finite_steps = 0;      // in a row
};

struct Tuning {
    std::string made_for;  // the device, the libraries and the shapes. On others, the choices mean nothing
    std::string choices;   // a line for each op: the number of its kernel, and its name
};

struct RunRecord {
    int64_t step = 0;        // steps completed
    bool evaluated = false;  // whatever evaluation fell due at this step is in the log
    GuardHistory guard;
    ModelTraits traits;  // kept in the model file, and not in the state

    std::vector<std::string> settings;  // as "--lr=0.003"
    bool warms_up = false;              // under -k constant too, which llm.c and version 0.1.0 did not
    std::string working_folder;         // in which their paths were given
    std::string machine;                // the device and the libraries
    AutoChoices chosen;
    Tuning tuning;

    int64_t validation_rows = 0;  // in a validation batch, as the run began; 0 if that was not recorded
    DataOrder order;
    std::vector<uint64_t> shards;  // the data shards' fingerprints, as `order` numbers them
    ReferenceScores reference;     // for --dpo
};

}  // namespace llmc
