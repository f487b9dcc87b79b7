// Which tokenizer a run has, and whether its model and its shards were made with that one.
#pragma once
#include "llmc/data/input_files.h"
#include "llmc/train/run_config.h"

namespace llmc {

// For a descriptor without `v`: the size of the tokenizer that the run will have, or 0 if there is none.
int64_t vocabulary_to_draw(const Options& options);

// Fails if a model file's tokenizer was found elsewhere than beside it, and is far too small to be its own.
void require_models_own(const RunConfig& run, const Tokenizer& tokenizer);

// The same, and fails if the input has shards that another tokenizer made.
void require_same_tokenizer(const RunConfig& run, const Tokenizer& tokenizer, const Input& input);

}  // namespace llmc
