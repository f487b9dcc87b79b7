#include "llmc/cli/job.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "llmc/base/error.h"

namespace llmc {
namespace {

// Copies of a one-process trainer would each train alone, on the same data and the same GPU.
void refuse_several_processes(const Options& options) {
    constexpr const char* kRemedy = "this version trains in one process; start just one, with -d for a large batch";
    if (options.processes > 1 || options.rank > 0) {
        fail_usage("-pn %ld -pr %ld: %s", options.processes, options.rank, kRemedy);
    }
    for (const char* variable : {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
        const char* count = getenv(variable);
        if (count && strtol(count, nullptr, 10) > 1) fail_usage("%s is %s: %s", variable, count, kRemedy);
    }
}

Options supported(Options options) {
    if (options.command == Command::Train) refuse_several_processes(options);
    if ((options.save_every > 0 || options.save_minutes > 0 || options.max_minutes > 0) && options.output.empty()) {
        notice("nothing will be saved without -o DIR");
    }
    return options;
}

// In training a descriptor wins over a folder of its name: `-e d12 -o d12` must mean the same on every run.
std::optional<ModelFile> open_if_file(const Options& options) {
    const std::string& name = options.model;
    if (is_descriptor(name) && (options.command == Command::Train || !exists(name))) {
        if (exists(name) && !same_file(name, options.output))
            notice("-e %s is taken as a descriptor; write ./%s for the path", name.c_str(), name.c_str());
        return std::nullopt;
    }
    if (is_folder(name)) return newest_model(RunFolder(name));
    const bool is_path = exists(name) || ends_with(name, ".bin") || name.find('/') != std::string::npos;
    return is_path ? std::optional(open_checked_model(name)) : std::nullopt;
}

StateFormat state_format(const Options& options, DType precision) {
    if (precision == DType::FP32) return {};
    if (options.state != "lean") return {options.master_weights == 1, DType::FP32};
    if (options.has("--master-weights") && options.master_weights) {
        fail_usage("--state lean keeps no master weights, and -w 1 asks for them; leave one of the two out");
    }
    return StateFormat::lean();
}

RunShape run_shape(const Options& options, const GPT2Config& config, DType precision) {
    const int64_t B = options.command == Command::Generate ? 1 : options.batch,
                  T = options.has("--seq-len") ? options.seq_len : std::min(options.seq_len, config.maxT);
    if (T > config.maxT) fail_usage("-t %ld is more than the model's context; use -t %ld or less", T, config.maxT);
    if (B * T > kMaxMicroBatchTokens) {
        fail_usage(
            "-b %ld -t %ld is %ld tokens in a micro-batch, and the limit is %ld; lower -b, and use -d for a "
            "large batch",
            B, T, B * T, kMaxMicroBatchTokens);
    }
    if (options.command != Command::Train) return {B, T, Recompute::Blocks, {}, false};
    const int64_t window = options.sample_every > 0 ? std::min(T, options.sample_length) : 0;
    return {B, T, Recompute(options.recompute), state_format(options, precision), true, window};
}

int64_t step_tokens(const Options& options, const RunShape& shape) {
    const int64_t micro = shape.B * shape.T, total = options.total_batch < 0 ? micro : options.total_batch;
    if (total % micro != 0) {
        fail_usage(
            "-d %ld is not a multiple of the %ld tokens in a micro-batch (-b %ld times -t %ld); use -d %ld, or "
            "change -b or -t",
            total, micro, shape.B, shape.T, round_up(total, micro));
    }
    return total;
}

}  // namespace

ModelSource::ModelSource(const Options& options, const Checkpoint* resumed)
    : file(resumed ? resumed->model : open_if_file(options)),
      layout(file ? file->config : parse_descriptor(options.model)) {}

Job::Job(Options flags, DType precision, RunFolder* folder, const Checkpoint* resumed)
    : options(supported(std::move(flags))),
      folder(folder),
      resumed(resumed),
      precision(precision),
      save_precision(meaning_of<DType>(options.save_precision,
                                       {{"auto", precision}, {"fp32", DType::FP32}, {"bf16", DType::BF16}})),
      model(options, resumed),
      shape(run_shape(options, model.layout.config(), precision)),
      tokens_per_step(step_tokens(options, shape)),
      transfer{meaning_of<Staging>(options.staging,
                                   {{"auto", Staging::Auto}, {"bulk", Staging::Bulk}, {"stream", Staging::Stream}}),
               int64_t(std::ceil(options.host_memory * kGiB))},
      retention{options.save_every, options.keep, options.keep_every} {}

void Job::fit_memory(const Planner& planner, int64_t free_bytes) {
    const auto stated = int64_t(options.device_memory * kGiB);
    const int64_t available = options.device_memory == 0 ? free_bytes : std::min(stated, free_bytes);
    const bool can_be_lean = precision == DType::BF16;
    const MemoryBudget budget(planner, available, options.total_batch > 0 ? tokens_per_step / shape.T : 0, can_be_lean);

    // A batch that is too large is the user's to lower. Only a model that is too large changes the numerics.
    const bool may_choose = shape.trains && can_be_lean && options.state == "auto" && !options.has("--master-weights");
    const RunShape least{1, shape.T, Recompute::Blocks, shape.state, shape.trains, shape.window};
    if (may_choose && !budget.fits(least)) {
        shape.state = StateFormat::lean();
        if (budget.fits(shape)) {
            notice("using --state lean: full state needs at least %s, and %s is free",
                   format_bytes(planner(least).total()).c_str(), format_bytes(available).c_str());
        }
    }
    if (options.dry_run) fputs(budget.report(shape).c_str(), stdout);
    budget.require(shape);
    memory = planner(shape);
}

void Job::require_room_for_weights(int64_t free_bytes) const {
    const int64_t bytes = model.layout.device_count() * size_of(precision);
    if (bytes <= free_bytes) return;
    fail("the weights of -e %s need %s of memory, and %s is free; choose a smaller model", options.model.c_str(),
         format_bytes(bytes).c_str(), format_bytes(free_bytes).c_str());
}

Tokenizer Job::find_tokenizer() const {
    const int64_t V = model.layout.config().V;
    std::vector<std::string> folders;
    if (model.file) folders.push_back(folder_of(model.file->path()));
    const std::string& data = options.has("--train-data") ? options.train_data : options.val_data;
    const bool has_data = options.has("--train-data") || options.has("--val-data");
    if (has_data) folders.push_back(folder_of(data));
    folders.emplace_back(".");
    Tokenizer tokenizer(options.tokenizer, folders, V);

    if (has_data && ends_with(data, ".bin") && !tokenizer.file_name().empty()) {
        const Tokenizer of_shards("", {folder_of(data)}, kMaxVocabulary);
        if (!of_shards.file_name().empty() && !of_shards.has_tokens_of(tokenizer)) {
            notice(
                "the shards lie beside '%s', and the model's tokenizer is '%s', whose tokens differ; unless that is "
                "meant, prepare the data again with the model's",
                of_shards.describe().c_str(), tokenizer.describe().c_str());
        }
    }
    return tokenizer;
}

}  // namespace llmc
