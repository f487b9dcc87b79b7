#include "llmc/train/model_source.h"

#include <algorithm>

#include "llmc/hub/safetensors.h"
#include "llmc/train/history.h"
#include "llmc/train/tokenizer_choice.h"

namespace llmc {
namespace {

bool is_hub_folder(const std::string& name) {
    return exists(name + "/config.json") && RunFolder(name).contents().models.empty();
}

StoredModel open_hub_folder(const std::string& folder, const Story& story) {
    const std::string path = folder + "/config.json";
    const ModelConfig config(path);
    if (!story.from_config) {
        fail(
            "'{0}' is a Hugging Face model; for a GPT-2, run `gpt2tool import '{0}' -o model.bin` first, and for the "
            "Llama family use train_llama",
            folder);
    }
    for (const char* key : {"quantization_config", "quantization"}) {
        if (config.has(key)) config.refuse(key, "so the model is quantised; use one in F32, F16 or BF16");
    }
    const ModelShape shape = story.from_config(config);
    if (const auto problem = shape.problem())
        fail("'{}' describes a model that cannot be computed: {}", path, *problem);
    ParameterLayout layout = story.layout(shape);
    StoredArray weights = open_safetensors(folder, layout);
    return {path, std::move(layout), {}, std::move(weights)};
}

// As in "HuggingFaceTB/SmolLM2-135M".
bool is_hub_name(const std::string& name) {
    const auto plain = [](unsigned char c) { return isalnum(c) != 0 || strchr("-_./", c); };
    return std::count(name.begin(), name.end(), '/') == 1 && isalnum(name[0]) != 0 && name.back() != '/' &&
           std::all_of(name.begin(), name.end(), plain) && !ends_with(name, ".bin") && !exists(name);
}

// In training a descriptor wins over a folder of its name: `-e d12 -o d12` must mean the same on every run.
std::optional<StoredModel> open_if_file(const Options& options, const Story& story) {
    if (!options.model && story.from_config)
        fail_usage("-e is missing; give a Hugging Face model's folder, a run's folder, or a shape such as {}",
                   story.sizes.example);
    const std::string name = options.model.value_or(kDefaultModel);
    if (is_descriptor(name, story.sizes) && (options.command == Command::Train || !exists(name))) {
        if (exists(name) && !same_file(name, options.output))
            notice("-e {0} is taken as a descriptor; write ./{0} for the path", name);
        return std::nullopt;
    }
    if (same_file(name, options.output) && is_hub_folder(name))
        fail_usage("-o '{}' is the Hugging Face model's own folder; give the run another", options.output);
    const bool is_path = exists(name) || ends_with(name, ".bin") || name.find_first_of("/@") != std::string::npos;
    return is_path ? std::optional(open_stored(name, story)) : std::nullopt;
}

ModelShape drawn_shape(const Options& options, const Story& story) {
    ModelShape shape = parse_descriptor(*options.model, story.sizes, vocabulary_to_draw(options));
    shape.variant = story.variant;
    return shape;
}

StartingModel with_its_base(const StoredModel& file, const Options& options, const Story& story) {
    const ModelShape& shape = file.layout.shape();
    const bool adapts = adapter_rank(shape) > 0;
    if (!adapts && !options.base.empty())
        fail_usage("--base is for adapters, and '{}' is a whole model; leave it out", file.path);
    if ((options.lora > 0 && options.lora != adapter_rank(shape)) ||
        options.lora_alpha.value_or(shape.setting("alpha")) != shape.setting("alpha")) {
        fail_usage(
            "--lora or --lora-alpha does not fit '{}', which is {}; leave both out to go on with it, or start a new "
            "run from a whole model",
            file.path, shape.descriptor());
    }
    StartingModel start{file, file.layout, file.traits};
    if (adapts) start.base = find_base(*start.file, options, story);
    return start;
}

}  // namespace

StoredModel open_stored(const std::string& name, const Story& story) {
    if (const auto found = find_step(name))
        return open_checked_model(found->folder.model_path(found->step), story.layouts());
    if (is_hub_folder(name)) return open_hub_folder(name, story);
    if (is_folder(name)) return newest_model(RunFolder(name), story.layouts());
    if (story.from_config && is_hub_name(name))
        fail(
            "there is no folder '{0}'; if it is a model on the Hugging Face hub, download it with: hf download {0} "
            "--local-dir {0}",
            name);
    return open_checked_model(name, story.layouts());
}

StartingModel starting_model(const Options& options, const Story& story, const Checkpoint* resumed) {
    if (resumed) return with_its_base(resumed->model, options, story);
    std::optional<StoredModel> model = open_if_file(options, story);
    if (model && (options.lora == 0 || adapter_rank(model->layout.shape()) > 0))
        return with_its_base(*model, options, story);
    if (options.lora == 0 && options.lora_alpha)
        fail_usage("--lora-alpha scales adapters; give their rank too, as --lora 16");
    if (!options.base.empty())
        fail_usage("--base says where the base of saved adapters is now; for new ones, give it to -e");
    if (!model) {
        const ParameterLayout layout = story.layout(drawn_shape(options, story));
        model = StoredModel{"", layout, ModelTraits::drawn(layout.shape()), {}};
    }
    if (options.lora == 0) return {std::nullopt, model->layout, model->traits};

    if (model->weights.empty() && !options.output.empty() && !options.dry_run)
        fail_usage("--lora saves only the adapters, and -e {} draws a base that no file holds; give -e a trained model",
                   *options.model);
    const double alpha = options.lora_alpha.value_or(2 * double(options.lora));
    StartingModel start{std::nullopt, story.layout(with_adapters(model->layout.shape(), options.lora, alpha)),
                        model->traits, model};
    if (!options.output.empty() && !options.dry_run) start.traits.base = identify_base(*model, *options.model);
    return start;
}

}  // namespace llmc
