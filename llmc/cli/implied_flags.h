// The defaults that follow from other flags, from a recipe and from the data.
#pragma once
#include "llmc/cli/flags.h"

namespace llmc {

// For a command that starts afresh. They count as given, so a run records them and a resume never works them out again.
CommandLine with_implied_flags(const CommandLine& line, const Shapes& sizes, int64_t ranks);

}  // namespace llmc
