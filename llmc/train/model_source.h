// What -e names.
#pragma once
#include "llmc/train/run_config.h"

namespace llmc {

// The model file that -e names, or nothing if it is a descriptor.
std::optional<ModelFile> open_if_file(const Options& options, const Story& story);

// The shape of the model that the descriptor in -e asks for.
ModelShape drawn_shape(const Options& options, const Story& story);

}  // namespace llmc
