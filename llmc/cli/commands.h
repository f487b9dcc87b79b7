// The program's commands: training, generate, eval and inspect.
#pragma once
#include <functional>

#include "llmc/cli/flags.h"

namespace llmc {

// Runs the command that the arguments ask for, and returns the exit status.
int run_command(int argc, char** argv, const Story& story);

// For other programs that take the trainer's flags: parses them, answers --help and --version, and calls `work`.
int run_with_flags(int argc, char** argv, const Story& story, const std::function<void(const CommandLine&)>& work);

void run_generate(RunConfig& run);
void run_eval(RunConfig& run);
void run_inspect(const std::string& path, const LayoutOf& layout_of);

// One attempt at a run: a fresh one, or a resume from one checkpoint.
struct Attempt {
    const CommandLine& line;
    RunConfig& run;
    RunFolder* folder;             // null without -o
    std::vector<int64_t> damaged;  // steps after the resumed one, whose files this run would overwrite
};

// With -y 1, tries the newest checkpoint first. If that proves damaged, now or while `work` loads it, the one before
// is tried. If none is good, that is an error.
void start_or_resume(const CommandLine& line, const Story& story, const Placement& placement,
                     const std::function<void(const Attempt&)>& work);

}  // namespace llmc
