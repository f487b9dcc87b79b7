// The `inspect` subcommand.
#pragma once
#include <string>

namespace llmc {

// Describes a model, state, shard, tokenizer or run folder on stdout, reads all of it, and fails on any damage.
void inspect(const std::string& path);

}  // namespace llmc
