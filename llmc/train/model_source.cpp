#include "llmc/train/model_source.h"

#include "llmc/train/history.h"
#include "llmc/train/tokenizer_choice.h"

namespace llmc {

// In training a descriptor wins over a folder of its name: `-e d12 -o d12` must mean the same on every run.
std::optional<ModelFile> open_if_file(const Options& options, const Story& story) {
    const std::string name = options.model.value_or(kDefaultModel);
    if (is_descriptor(name, story.sizes) && (options.command == Command::Train || !exists(name))) {
        if (exists(name) && !same_file(name, options.output))
            notice("-e {0} is taken as a descriptor; write ./{0} for the path", name);
        return std::nullopt;
    }
    if (const auto found = find_step(name))
        return open_checked_model(found->folder.model_path(found->step), story.layouts());
    if (is_folder(name)) return newest_model(RunFolder(name), story.layouts());
    const bool is_path = exists(name) || ends_with(name, ".bin") || name.find_first_of("/@") != std::string::npos;
    return is_path ? std::optional(open_checked_model(name, story.layouts())) : std::nullopt;
}

ModelShape drawn_shape(const Options& options, const Story& story) {
    ModelShape shape = parse_descriptor(*options.model, story.sizes, vocabulary_to_draw(options));
    shape.variant = story.variant;
    return shape;
}

}  // namespace llmc
