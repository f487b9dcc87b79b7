// Flags that the other flags would leave without effect.
#pragma once
#include "llmc/train/run_config.h"

namespace llmc {

// Such a flag is a usage error, unless the run's checkpoint has `recorded` that very value: a run must always be able
// to go on, under the command that began it or under a changed one.
void refuse_idle_flags(const RunConfig& run, const Options& recorded);

}  // namespace llmc
