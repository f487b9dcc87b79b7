// What every run of the program does before and after its real work.
#pragma once
#include <functional>

#include "llmc/cli/options.h"

namespace llmc {

// Parses the command line, answers --help and --version, calls `work`, and turns an error into an exit status.
int run_command(int argc, char** argv, const std::function<void(const Options&)>& work);

}  // namespace llmc
