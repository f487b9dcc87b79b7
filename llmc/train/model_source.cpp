#include "llmc/train/model_source.h"

#include "llmc/train/history.h"

namespace llmc {

// In training a descriptor wins over a folder of its name: `-e d12 -o d12` must mean the same on every run.
std::optional<ModelFile> open_if_file(const Options& options, const Architecture& architecture) {
    const std::string name = options.model.value_or(kDefaultModel);
    if (is_descriptor(name, architecture.sizes) && (options.command == Command::Train || !exists(name))) {
        if (exists(name) && !same_file(name, options.output))
            notice("-e {0} is taken as a descriptor; write ./{0} for the path", name);
        return std::nullopt;
    }
    if (const auto found = find_step(name))
        return open_checked_model(found->folder.model_path(found->step), architecture.layout);
    if (is_folder(name)) return newest_model(RunFolder(name), architecture.layout);
    const bool is_path = exists(name) || ends_with(name, ".bin") || name.find_first_of("/@") != std::string::npos;
    return is_path ? std::optional(open_checked_model(name, architecture.layout)) : std::nullopt;
}

ModelShape drawn_shape(const Options& options, const Architecture& architecture) {
    const size_t tokens = options.tokenizer.empty() ? 0 : Tokenizer(options.tokenizer, {}, kMaxVocabulary).size();
    return parse_descriptor(*options.model, architecture.sizes, int64_t(tokens));
}

Tokenizer find_tokenizer(const RunConfig& run) {
    std::optional<std::string> data = run.options.train_data ? run.options.train_data : run.options.val_data;
    if (!run.options.mix.empty()) data = run.options.mix[0].pattern;
    std::vector<std::string> folders;
    if (run.file) folders.push_back(folder_of(run.file->path()));
    if (data) folders.push_back(folder_of(*data));
    folders.emplace_back(".");
    Tokenizer tokenizer(run.options.tokenizer, folders, run.layout.shape().vocabulary, run.options.special_tokens);
    if (!data || !ends_with(*data, ".bin") || tokenizer.file_name().empty()) return tokenizer;

    const Tokenizer of_shards("", {folder_of(*data)}, kMaxVocabulary);
    if (!of_shards.file_name().empty() && !of_shards.has_tokens_of(tokenizer)) {
        notice(
            "the shards lie beside '{}', and the model's tokenizer is '{}', whose tokens differ; unless that is meant, "
            "prepare the data again with the model's",
            of_shards.describe(), tokenizer.describe());
    }
    return tokenizer;
}

}  // namespace llmc
