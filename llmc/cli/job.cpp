#include "llmc/cli/job.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "llmc/base/error.h"
#include "llmc/base/parallel.h"
#include "llmc/cli/resume.h"
#include "llmc/train/run_log.h"

namespace llmc {
namespace {

constexpr int64_t kLongestTextTail = 1 << 20;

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

// The options have already checked that the word is one of these.
template <class T>
T meaning_of(const std::string& word, std::initializer_list<std::pair<const char*, T>> meanings) {
    return std::find_if(meanings.begin(), meanings.end(), [&](const auto& m) { return word == m.first; })->second;
}

// The run's models then carry their tokenizer, wherever the folder goes.
void keep_copy_of(const Tokenizer& tokenizer, const RunFolder& folder) {
    if (tokenizer.file_name().empty()) return;
    std::vector<std::string> different;
    for (const char* name : {Tokenizer::kBinName, Tokenizer::kJsonName}) {
        const std::string path = folder.path() + "/" + name;
        if (!exists(path)) continue;
        if (File::open_to_read(path).read_prefix(INT32_MAX) == tokenizer.file_content()) return;
        different.emplace_back(name);
    }
    if (!different.empty())
        notice("another tokenizer was here, and is now in '%s'", folder.set_aside({}, "previous", different).c_str());
    AtomicFile copy(folder.path() + "/" + tokenizer.file_name());
    copy.file().append(tokenizer.file_content());
    copy.commit();
}

Schedule make_schedule(const Job& job, const Corpus& corpus) {
    const Options& o = job.options;
    const int64_t steps = o.steps >= 0 ? o.steps : corpus.tokens() / job.tokens_per_step;
    if (steps == 0 && o.steps < 0) {
        fail("one epoch is %ld tokens, less than a step of %ld; set the steps with -x, or lower -d", corpus.tokens(),
             job.tokens_per_step);
    }
    using Kind = Schedule::Kind;
    const auto kind = meaning_of<Kind>(o.schedule, {{"cosine", Kind::Cosine},
                                                    {"linear", Kind::Linear},
                                                    {"constant", Kind::Constant},
                                                    {"wsd", Kind::WarmupStableDecay}});
    return {kind, float(o.learning_rate), float(o.final_fraction), o.warmup, steps};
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

void Job::claim_folder() const {
    if (folder) folder->lock();
}

void Job::tidy_folder(const Tokenizer& tokenizer) const {
    if (!folder) return;
    folder->remove_temporary_files();
    if (!passed_over.empty())
        notice("the checkpoints that were passed over are kept in '%s'",
               folder->set_aside(passed_over, "damaged").c_str());
    if (!options.resume) set_aside_earlier_run();
    keep_copy_of(tokenizer, *folder);
}

void Job::set_aside_earlier_run() const {
    const RunFolder::Contents found = folder->contents();
    std::vector<int64_t> steps = found.complete;
    steps.insert(steps.end(), found.interrupted.begin(), found.interrupted.end());
    // A bare model of step 0 that this run starts from is this run's own.
    const bool own_start = model.file && same_file(model.file->path(), folder->model_path(0)) &&
                           model.file->weights.dtype == precision && save_precision == precision;
    std::copy_if(found.unmarked.begin(), found.unmarked.end(), std::back_inserter(steps),
                 [&](int64_t step) { return step > 0 || !own_start; });
    if (steps.empty() && !exists(folder->log_path()) && !exists(folder->metrics_path())) return;
    std::vector<std::string> others{"main.log", "metrics.jsonl"};
    if (!steps.empty()) others.insert(others.end(), {Tokenizer::kBinName, Tokenizer::kJsonName});
    notice("'%s' held an earlier run, which is now in '%s'; -y 1 goes on with a run instead", folder->path().c_str(),
           folder->set_aside(steps, "previous", others).c_str());
}

std::optional<LogFiles> Job::open_logs() const {
    if (!folder) return std::nullopt;
    const auto open = [&](const std::string& path) {
        return resumed ? reopen_log(path, resumed->state.record.step, resumed->state.record.evaluated)
                       : File::create(path);
    };
    return LogFiles{open(folder->log_path()), open(folder->metrics_path())};
}

CheckpointWriter::Settings Job::writer_settings() const {
    return {folder, save_precision, retention, transfer,
            resumed ? std::optional(resumed->state.record.step) : std::nullopt};
}

bool JobData::wanted(const Job& job) {
    const Options& o = job.options;
    if (!o.dry_run || o.has("--train-data") || o.has("--val-data") || exists(o.train_data)) return true;
    notice("no data was checked, because -i is not given");
    return false;
}

JobData JobData::open(const Job& job) {
    const Options& o = job.options;
    const GPT2Config& config = job.model.layout.config();
    const int64_t B = job.shape.B, T = job.shape.T;
    const bool validates = o.val_every > 0 && o.val_batches != 0;

    Tokenizer tokenizer = job.find_tokenizer();
    // -a 1 trains on the validation data, and needs -i only to take a text's tail.
    const bool reads_train = !o.overfit || (o.has("--train-data") && !o.has("--val-data"));
    Corpus train =
        reads_train ? Corpus("-i", o.train_data, config.V, tokenizer) : Corpus("-j", o.val_data, config.V, tokenizer);
    std::optional<Corpus> validation;
    if (!reads_train) {
        validation = train;
    } else if (train.is_text() && !o.has("--val-data")) {
        validation = train.split_tail(std::min(train.tokens() / 10, kLongestTextTail));
    } else if (o.overfit || (validates && (o.has("--val-data") || exists(o.val_data)))) {
        validation.emplace("-j", o.val_data, config.V, tokenizer);
    } else if (validates) {
        notice("no validation, because -j is not given");
    }
    if (o.overfit) train = *validation;

    const DataOrder order = choose_data_order(job, train);
    JobData data{TrainLoader(train, order), {}, {}, std::move(tokenizer), make_schedule(job, train), {}};
    if (job.folder) data.shard_fingerprints = train.fingerprints();
    if (validates && validation) data.validation.emplace(*validation, B, T, o.val_batches);
    if (o.hellaswag && (o.has("--hellaswag-data") || exists(o.hellaswag_data))) {
        data.hellaswag.emplace(o.hellaswag_data, config.V, T);
    } else if (o.hellaswag) {
        notice("-h 1: there is no %s, so HellaSwag is not scored; `gpt2tool prepare hellaswag` makes it",
               o.hellaswag_data.c_str());
    }
    const std::string& no_tokenizer = data.tokenizer.why_ids_only();
    if (o.sample_every > 0 && !no_tokenizer.empty()) notice("samples will show token ids: %s", no_tokenizer.c_str());
    if (T < config.maxT) notice("-t %ld trains only the first %ld of the model's %ld positions", T, T, config.maxT);
    return data;
}

RunRecord starting_record(const Job& job, const JobData& data, const std::string& machine) {
    RunRecord record = job.resumed ? job.resumed->state.record : RunRecord();
    if (!record.machine.empty() && record.machine != machine) {
        notice("the checkpoint is from %s; on %s the run sees the same data, and its last digits may differ",
               record.machine.c_str(), machine.c_str());
    }
    record.settings = settings_to_record(job, data.schedule.steps);
    record.working_folder = working_folder();
    record.machine = machine;
    record.order = data.train.order();
    record.shards = data.shard_fingerprints;
    return record;
}

void print_settings(const Job& job, const JobData& data, const std::string& device, const std::string& libraries) {
    const Options& o = job.options;
    const ParameterLayout& layout = job.model.layout;
    const StateFormat state = job.shape.state;
    const std::pair<const char*, std::string> rows[] = {
        {"model", job.model.file ? job.model.file->path() : strprintf("drawn with seed %ld", o.seed)},
        {"shape", strprintf("%s, %ld parameters", layout.config().descriptor().c_str(), layout.parameter_count())},
        {"device", Device::is_host() ? strprintf("%s, %d threads", device.c_str(), thread_count()) : device},
        {"libraries", libraries},
        {"precision", strprintf("%s weights%s, %s gradients and moments", name_of(job.precision),
                                state.master ? " with FP32 masters" : "", name_of(state.dtype))},
        {"memory", strprintf("%s with -r %d", format_bytes(job.memory.total()).c_str(), int(job.shape.recompute))},
        {"data", strprintf("%ld tokens", data.train.corpus().tokens())},
        {"tokenizer", data.tokenizer.describe()},
        {"step", strprintf("%ld tokens: %ld x (B %ld, T %ld)", job.tokens_per_step, job.micro_batches(), job.shape.B,
                           job.shape.T)},
        {"schedule",
         strprintf("%ld steps, %s, peak %g, warm-up %ld, final fraction %g, weight decay %g", data.schedule.steps,
                   o.schedule.c_str(), o.learning_rate, o.warmup, o.final_fraction, o.weight_decay)},
        {"output", o.output.empty() ? "none: give -o DIR to keep the model" : o.output},
    };
    for (const auto& [name, value] : rows) printf("| %-9s | %s\n", name, printable(value).c_str());
}

}  // namespace llmc
