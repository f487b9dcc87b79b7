// From the flags of `generate` and `eval` to checked requests.
#pragma once
#include "llmc/cli/job.h"
#include "llmc/infer/commands.h"

namespace llmc {

Generation open_generation(const Job& job, Tokenizer& tokenizer);
Evaluation open_evaluation(const Job& job, Tokenizer& tokenizer);

}  // namespace llmc
