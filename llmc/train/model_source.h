// What -e and --lora name.
#pragma once
#include "llmc/checkpoint/checkpoint.h"
#include "llmc/train/options.h"
#include "llmc/train/story.h"

namespace llmc {

// The model as a run begins.
struct StartingModel {
    std::optional<StoredModel> file;  // absent if the weights are to be drawn
    ParameterLayout layout;           // of the weights that are trained and saved
    ModelTraits traits;

    // If those are adapters: the frozen model under them. It has no weights if they are to be drawn.
    std::optional<StoredModel> base{};

    const ParameterLayout& computed() const { return base ? base->layout : layout; }
};

StartingModel starting_model(const Options& options, const Story& story, const Checkpoint* resumed);

// The model at a path: a file, a run, RUN@STEP, or a Hugging Face folder.
StoredModel open_stored(const std::string& name, const Story& story);

// How adapters are to know this base again. `name` is as the user gave it.
BaseModel identify_base(const StoredModel& base, const std::string& name);

// The base of these adapters, at --base or -e, where it was, or nearby. Fails unless its content is the same.
StoredModel find_base(const StoredModel& adapters, const Options& options, const Story& story);

}  // namespace llmc
