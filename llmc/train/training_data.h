// A training run's data, opened and checked, and the schedule, whose length may follow from it.
#pragma once
#include "llmc/infer/evaluation.h"
#include "llmc/train/data_sources.h"
#include "llmc/train/reference_model.h"

namespace llmc {

// The run's validation loss is the weighted mean of these sets' losses.
struct ValidationSet {
    std::string source;  // the pattern of a source of --mix, or empty for -j
    double weight;
    ValidationLoader loader;
};

struct TrainingData {
    Tokenizer tokenizer;
    std::unique_ptr<Loader> train{};
    int64_t tokens = 0;   // to train on
    bool masked = false;  // whether any of them are in masked shards
    FileUse files{};
    std::vector<std::string> sources{};    // a line about each source of --mix
    std::vector<uint64_t> fingerprints{};  // of the training shards
    std::vector<ValidationSet> validation{};
    int64_t validation_rows = 0;  // in each batch
    std::optional<HellaSwag> hellaswag{};
    Schedule schedule{};
    std::optional<UnscoredPairs> unscored_pairs{};  // with --dpo
};

// A resumed run keeps its data order unless the data, the step or the seed has changed, and its validation
// batches always. `recorded` are the options in its checkpoint.
TrainingData open_training_data(const RunConfig& run, const Options& recorded);

}  // namespace llmc
