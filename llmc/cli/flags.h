// The command line. flags.cpp has one row for each flag, which drives parsing, --help and what a checkpoint records.
#pragma once
#include <set>
#include <string>
#include <vector>

#include "llmc/train/run_config.h"

namespace llmc {

struct CommandLine {
    Options options;
    std::set<const struct Flag*> given;
};

// An unknown flag, or a value that is not wholly of the flag's kind and range, is a usage error.
CommandLine parse_command_line(const std::vector<std::string>& arguments);

bool is_given(const CommandLine& line, const std::string& flag);

// Adds those of the `arguments` whose flags are not given.
CommandLine with_defaults(CommandLine line, const std::vector<std::string>& arguments);

// The arguments that a checkpoint records: the given flags that describe the run rather than this machine or this
// launch, and the values that the run has worked out for itself.
std::vector<std::string> settings_to_record(CommandLine line, const RunConfig& run, int64_t steps);

// A checkpoint's settings, overridden by the flags that are given now. Reports each one that changes.
CommandLine resumed_command_line(const CommandLine& line, const RunRecord& record);

// Every flag that must be the same on all ranks, with its value.
std::vector<std::string> flags_that_ranks_share(const CommandLine& line);

std::string value_text(Schedule::Kind kind);
std::string help_text(const std::string& program, Command command, const Story& story);

}  // namespace llmc
