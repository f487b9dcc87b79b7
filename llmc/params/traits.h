// What a model's user must know besides its shape and its weights. It travels in the model file's header, and the
// default of each field is what a file of llm.c's means.
#pragma once
#include <algorithm>

#include "llmc/params/shape.h"

namespace llmc {

// The frozen model that adapters belong to.
struct BaseModel {
    std::string checksum;    // of its content; empty for a whole model
    std::string path, name;  // where it was: in full, and from the folder that the run started in
};

struct ModelTraits {
    int64_t untrained_positions = 0;  // at the end of the context: they still hold what was drawn
    bool marks_prompts = false;       // an end-of-text token goes before a prompt, as it does in masked shards
    bool exact_gelu = false;          // nanoGPT's activation, in place of GPT-2's tanh form
    BaseModel base{};

    static ModelTraits drawn(const ModelShape& shape) { return {shape.context}; }

    // The longest sequence to give the model. Before any training, one position is as good as another.
    int64_t length(const ModelShape& shape) const {
        return untrained_positions < shape.context ? shape.context - untrained_positions : shape.context;
    }

    // Whether a program that ignores these fields, as llm.c does, still computes this model's logits.
    bool is_plain_gpt2() const { return !exact_gelu; }

    void note_step(const ModelShape& shape, int64_t T, bool on_masked_shards) {
        untrained_positions = std::min(untrained_positions, shape.context - T);
        marks_prompts = marks_prompts || on_masked_shards;
    }
};

}  // namespace llmc
