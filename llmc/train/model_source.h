// What -e names.
#pragma once
#include "llmc/train/run_config.h"

namespace llmc {

// The model at a path: a file, a run, RUN@STEP, or a Hugging Face folder.
StoredModel open_stored(const std::string& name, const Story& story);

// The model that -e names, or nothing if it is a descriptor.
std::optional<StoredModel> open_if_file(const Options& options, const Story& story);

// The shape of the model that the descriptor in -e asks for.
ModelShape drawn_shape(const Options& options, const Story& story);

}  // namespace llmc
