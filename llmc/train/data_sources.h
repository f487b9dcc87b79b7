// What -i, --mix and -j name, split into what a run trains on and what validates it.
#pragma once
#include "llmc/data/input_files.h"
#include "llmc/train/run_config.h"

namespace llmc {

// One -i, or one --mix.
struct Source {
    std::string pattern;
    double weight;
    Corpus train;
    std::optional<Corpus> validation{};
    bool spreads_validation = false;  // it has many texts, so its first batches would not stand for it
};

// Which file went where.
struct FileUse {
    std::vector<std::string> trained, validated, ends_validated, held_out, skipped;

    // Rows of the start-up table, each with its name.
    std::vector<std::pair<const char*, std::string>> rows() const;
};

struct DataSources {
    std::vector<Source> sources{};
    std::optional<Corpus> validation{};  // -j beside --mix
    FileUse files{};
    SplitRule rule = SplitRule::ByNameAndContent;
};

// A resumed run keeps the rule that it began with for as long as its data is the same. `recorded` are the options in
// its checkpoint.
DataSources open_sources(const RunConfig& run, const Options& recorded, Tokenizer& tokenizer);

// What `eval` scores.
Corpus open_to_score(const RunConfig& run, const char* flag, const std::string& pattern, Tokenizer& tokenizer);

// The record of the checkpoint that the run goes on from. Null for a fresh run, and for llm.c's checkpoints.
const RunRecord* record_of(const RunConfig& run);

inline bool validates(const Options& o) { return o.val_every > 0 && o.val_batches != 0; }

}  // namespace llmc
