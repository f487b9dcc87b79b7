// A run's schedule, from its flags, its data and its checkpoint.
#pragma once
#include "llmc/train/run_config.h"

namespace llmc {

// `recorded` are the options in the run's checkpoint, and `tokens` is one epoch.
Schedule make_schedule(const RunConfig& run, const Options& recorded, int64_t tokens);

}  // namespace llmc
