// Both stories without their main, for programs that need a model's table or its functions.
#pragma once
#define main trainer_main
#include "train_gpt2.cu"  // NOLINT(bugprone-suspicious-include)
#undef main
#define main llama_main
#define kVariant kLlamaVariant
#define kSizes kLlamaSizes
#include "train_llama.cu"  // NOLINT(bugprone-suspicious-include)
#undef main
#undef kVariant
#undef kSizes

namespace llmc {

inline ParameterLayout gpt2_layout(const ModelShape& shape) { return GPT2(shape).layout(); }

inline ParameterLayout layout_named(const std::string& descriptor) {
    return gpt2_layout(parse_descriptor(descriptor, kGPT2.sizes));
}

}  // namespace llmc
