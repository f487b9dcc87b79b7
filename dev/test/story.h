// train_gpt2.cu without its main, for programs that need the model's table or its functions.
#pragma once
#define main trainer_main
#include "train_gpt2.cu"  // NOLINT(bugprone-suspicious-include)
#undef main

namespace llmc {

inline ParameterLayout gpt2_layout(const ModelShape& shape) { return GPT2(shape).layout(); }

inline ParameterLayout layout_named(const std::string& descriptor) {
    return gpt2_layout(parse_descriptor(descriptor, kGPT2.sizes));
}

}  // namespace llmc
