#include "llmc/cli/flags.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <variant>

namespace llmc {

struct Limits {
    double least = 0, most = 0;
    bool automatic = false;  // -1 is allowed too
};

constexpr double kMostSteps = 2e9, kLargestFloat = 3e38;
constexpr Limits kSwitch{0, 1}, kCount{0, kMostSteps}, kPositive{1, kMostSteps}, kReal{0, kLargestFloat};
constexpr Limits kInterval{-kMostSteps, kMostSteps}, kGibibytes{0, 1e6};

using O = Options;
template <class... Types>
using FieldOf = std::variant<std::monostate, Types O::*...>;
using Field = FieldOf<int64_t, double, std::string, bool, std::optional<int64_t>, std::optional<std::string>,
                      std::optional<bool>, std::optional<double>, std::vector<MixFlag>, std::vector<std::string>,
                      std::optional<Recompute>, OptimizerKind, Schedule::Kind, SavePrecision, StateKind, OffloadKind,
                      Tune, AttentionKind, Staging, RendezvousKind>;

// Which commands take a flag, whether a checkpoint records it, and whether all ranks must give it alike.
enum Use { kTrain = 1, kGenerate = 2, kEval = 4, kRecorded = 8, kShared = 16 };
constexpr int kRun = kTrain | kRecorded | kShared, kPath = kTrain | kRecorded, kAny = kTrain | kGenerate | kEval;

struct Flag {
    const char* short_name;
    const char* long_name;
    const char* value;  // its name in the help, and empty for a switch. For an enum, "a|b|c" lists the words in order
    Field field;
    int use;
    Limits limits;
    const char* help;
};

namespace {

constexpr Flag heading(const char* title) { return {"", "", "", {}, 0, {}, title}; }

// clang-format off
constexpr Flag kFlags[] = {
    heading("Model and data"),
    {"-e",  "--model",          "MODEL",  &O::model,          kAny, {}, "a model file, a run's folder, RUN@STEP or RUN@best; "},
    {"",    "--lora",           "R",      &O::lora,           kRun, {0, kMaxRank}, "train adapters of this rank on the blocks' linear layers, and nothing else; 0 trains the whole model"},
    {"",    "--lora-alpha",     "A",      &O::lora_alpha,     kRun, {1e-6, 1e6}, "the adapters are scaled by A / R; unset, A is 2R"},
    {"",    "--dpo",            "BETA",   &O::dpo,            kRun, {0, 1e3}, "train on preference pairs by DPO; 0.1 is usual, and a larger BETA stays nearer to the starting model; 0 is off"},
    {"",    "--base",           "MODEL",  &O::base,           kAny, {}, "where the base model of saved adapters is now, if it is not found"},
    {"-i",  "--train-data",     "GLOB",   &O::train_data,     kPath | kEval, {}, "a file, a folder or a pattern of token shards or plain text"},
    {"",    "--mix",            "PATTERN=WEIGHT", &O::mix,    kPath, {1e-9, 1e15}, "in place of -i, and repeatable: rows are drawn from the sources in these proportions"},
    {"-j",  "--val-data",       "GLOB",   &O::val_data,       kPath | kEval, {}, "the same, for validation; unset, the validation split of -i, or a tenth of its text"},
    {"",    "--tokenizer",      "FILE",   &O::tokenizer,      kAny, {}, "a gpt2_tokenizer.bin, a tokenizer.json or a model's folder; unset, the one beside the model, beside the data, or here"},
    {"",    "--special-tokens", "",       &O::special_tokens, kRun | kAny, {}, "a special token's name in a text, such as <|endoftext|>, is that token, not ordinary text"},
    {"",    "--seed",           "N",      &O::seed,           kRun | kGenerate, {0, 4294967295.0}, "of the weights, the data order and the rounding, or of generate's draws"},
    heading("Batches and training"),
    {"-b",  "--batch",          "N",      &O::batch,          kRun | kAny, {1, 1 << 26}, "sequences in a rank's micro-batch, or that --prompts decodes at once; unset and with -d, the fastest that fits"},
    {"-t",  "--seq-len",        "N",      &O::seq_len,        kRun | kAny, {1, 1 << 20}, "tokens in a sequence; unset, that of masked shards, or no more than the model's context"},
    {"-d",  "--total-batch",    "N",      &O::total_batch,    kRun, {1, kMostSteps, true}, "tokens in a step over all ranks, a multiple of -b times -t times the ranks; -1 is one micro-batch each"},
    {"-x",  "--steps",          "N",      &O::steps,          kRun, {0, kMostSteps, true}, "optimizer steps; -1 is one epoch"},
    {"",    "--epochs",         "X",      &O::epochs,         kRun, {1e-9, 1e6}, "in place of -x: passes over the training data; unset and with --lora or --dpo, 3"},
    {"",    "--patience",       "N",      &O::patience,       kRun, kCount, "stop when N times -v steps have not lowered the validation loss, and keep the best model; 0 is off"},
    {"",    "--optimizer",      "adamw|muon", &O::optimizer,  kRun, {}, "muon takes the blocks' matrices, and leaves the rest to AdamW"},
    {"-k",  "--schedule",       "cosine|linear|constant|wsd", &O::schedule, kRun, {}, "of the learning rate"},
    {"-l",  "--lr",             "X",      &O::learning_rate,  kRun, kReal, "peak learning rate; unset and with --dpo, 1e-6, or 5e-6 for adapters"},
    {"-u",  "--warmup",         "N",      &O::warmup,         kRun, {0, kMostSteps, true}, "warm-up steps; -1 is a twentieth of the run, as with --lora or --dpo"},
    {"-q",  "--final-lr-fraction", "X",   &O::final_fraction, kRun, kReal, "final learning rate, as a fraction of the peak; unset and with --lora or --dpo, 0"},
    {"",    "--cooldown",       "F",      &O::cooldown,       kRun, {0, 1}, "the share of a wsd run's steps that decays"},
    {"-c",  "--weight-decay",   "X",      &O::weight_decay,   kRun, kReal, "on matrices and embeddings"},
    {"",    "--beta1",          "X",      &O::beta1,          kRun, {0, 0.999999}, "how slowly AdamW's mean of the gradient changes"},
    {"",    "--beta2",          "X",      &O::beta2,          kRun, {0, 0.999999}, "the same for its mean of the squares"},
    {"",    "--epsilon",        "X",      &O::epsilon,        kRun, {1e-30, 1}, "added to the root of that mean"},
    {"",    "--clip",           "X",      &O::clip,           kRun, kReal, "a gradient with a larger norm is scaled down to this; 0 is off"},
    {"",    "--dropout",        "P",      &O::dropout,        kRun, {0, 0.99}, "on the embeddings' sum and on each branch's output, in training only"},
    {"-sl", "--skip-loss",      "Z",      &O::skip_loss,      kRun, kReal, "skip an update whose loss has a z-score above this; 0 is off"},
    {"-sg", "--skip-grad",      "Z",      &O::skip_grad,      kRun, kReal, "the same for the gradient norm"},
    {"-a",  "--overfit",        "0|1",    &O::overfit,        kRun, kSwitch, "train on the first validation batches at every step"},
    heading("Output"),
    {"-o",  "--output",         "DIR",    &O::output,         kTrain, {}, "folder for main.log and the checkpoints; the last step is always saved"},
    {"-n",  "--save-every",     "N",      &O::save_every,     kRun, kCount, "steps between checkpoints; 0 saves at the end only"},
    {"-nk", "--keep",           "N",      &O::keep,           kRun, kCount, "recent checkpoints to keep; 0 keeps all"},
    {"-nm", "--keep-every",     "N",      &O::keep_every,     kRun, kCount, "also keep those at multiples of this step"},
    {"",    "--keep-best",      "N",      &O::keep_best,      kRun, kCount, "also keep the N with the lowest validation loss"},
    {"",    "--from",           "RUN@STEP", &O::from,         kTrain, {}, "start the run in -o from that checkpoint's whole state and settings; also RUN@best"},
    {"-y",  "--resume",         "0|1",    &O::resume,         kTrain | kShared, kSwitch, "1 goes on from the newest good checkpoint in -o, with its settings, or starts if there is none"},
    {"",    "--save-minutes",   "M",      &O::save_minutes,   kRun, kReal, "also save when this long has passed since the last save; 0 is off"},
    {"",    "--max-minutes",    "M",      &O::max_minutes,    kRun, kReal, "save and stop this long after launch; 0 is off"},
    {"",    "--save-precision", "auto|fp32|bf16", &O::save_precision, kRun, {}, "of model files; auto is the build's"},
    heading("Evaluation"),
    {"-v",  "--val-every",      "N",      &O::val_every,      kRun, kCount, "steps between validations; 0 is off"},
    {"-m",  "--val-batches",    "N",      &O::val_batches,    kRun | kEval, {0, kMostSteps, true}, "batches a rank in a validation; -1 is all"},
    {"-s",  "--sample-every",   "N",      &O::sample_every,   kRun, kInterval, "steps between samples; 0 is off, as with --lora or --dpo"},
    {"-g",  "--sample-length",  "N",      &O::sample_length,  kRun, kPositive, "tokens in a sample, counting the start token"},
    {"-h",  "--hellaswag",      "0|1",    &O::hellaswag,      kRun | kEval, kSwitch, "also score HellaSwag"},
    {"",    "--hellaswag-data", "FILE",   &O::hellaswag_data, kPath | kEval, {}, "as `gpt2tool prepare hellaswag` writes it; it implies -h 1"},
    {"",    "--json",           "",       &O::json,           kEval, {}, "print the results as one JSON object"},
    {"",    "--per-record",     "",       &O::per_record,     kEval, {}, "score each record by itself, and print a JSON line for each"},
    {"-lg", "--gpu-log-every",  "N",      &O::gpu_log_every,  kRun, kInterval, "steps between lines of GPU load, clocks and power; -1 is off"},
    heading("Generation"),
    {"",    "--prompt",         "TEXT",   &O::prompt,         kGenerate, {}, "to continue; unset, it is read from standard input"},
    {"",    "--prompts",        "FILE",   &O::prompts,        kGenerate, {}, "a prompt on each line, as text or, in a .jsonl file, as a record; prints a JSON line for each"},
    {"",    "--system",         "TEXT",   &O::system,         kGenerate, {}, "the system message, in place of the template's own; it implies --chat"},
    {"",    "--max-tokens",     "N",      &O::max_tokens,     kGenerate, kPositive, "to draw"},
    {"",    "--temperature",    "X",      &O::temperature,    kGenerate, kReal, "0 is greedy"},
    {"",    "--top-k",          "N",      &O::top_k,          kGenerate, kCount, "draw among the N likeliest tokens; 0 is all"},
    {"",    "--top-p",          "X",      &O::top_p,          kGenerate, {0, 1}, "then among the fewest whose probabilities reach X"},
    {"",    "--repetition-penalty", "X",  &O::repetition_penalty, kGenerate, {1e-3, 1e3}, "above 1, tokens that the prompt or the output has already become less likely"},
    {"",    "--stop",           "TEXT",   &O::stop,           kGenerate, {}, "repeatable: end with the token that completes this text"},
    {"",    "--chat",           "",       &O::chat,           kGenerate, {}, "answer the prompt in the chat template; on a terminal, hold a conversation"},
    {"",    "--keep-going",     "",       &O::keep_going,     kGenerate, {}, "do not stop at a stop token"},
    {"",    "--logits",         "FILE",   &O::logits,         kGenerate, {}, "also write each draw's V logits there, as float32"},
    heading("Speed and memory"),
    {"-r",  "--recompute",      "0|1|2|3", &O::recompute,     kRun, {0, 3}, "recompute in the backward pass: nothing, GELU, also LayerNorm, whole blocks; unset, the fastest that fits"},
    {"-w",  "--master-weights", "0|1",    &O::master_weights, kRun, kSwitch, "keep an FP32 copy of BF16 weights"},
    {"",    "--state",          "auto|full|lean", &O::state,  kRun, {}, "gradients and moments in FP32 (full) or BF16 (lean); auto is full if that can fit"},
    {"",    "--offload",        "auto|none|optimizer|all", &O::offload, kTrain | kShared, {}, "keep in host memory: nothing; the master weights and moments; those and the gradients; auto is the least that fits"},
    {"-f",  "--tf32",           "0|1",    &O::tf32,           kRun | kAny, kSwitch, "allow TF32 products in an FP32 build"},
    {"-ge", "--gelu-fusion",    "0|1|2",  &O::gelu_fusion,    kRun, {0, 2, true}, "GELU inside the product: no, forward, both passes; -1 is whichever tuning finds faster"},
    {"",    "--fp8",            "",       &O::fp8,            kRun, {}, "run the blocks' products in FP8, on compute capability 8.9 or later; --fp8=0 ends that on a resume"},
    {"",    "--tune",           "on|off", &O::tune,           kRun, {}, "time the GPU's candidate kernels once, and keep the choice in a cache and in checkpoints"},
    {"",    "--attention",      "auto|own", &O::attention,    kRun | kAny, {}, "auto is cuDNN's kernel where it has one"},
    {"",    "--staging",        "auto|bulk|stream", &O::staging, kAny, {}, "weights reach the GPU in one copy, or through a small ring"},
    {"",    "--host-memory",    "GIB",    &O::host_memory,    kAny, kGibibytes, "the host memory to plan with: for --offload, for staging and for a checkpoint's copy; 0 follows what is available"},
    {"",    "--device-memory",  "GIB",    &O::device_memory,  kTrain, kGibibytes, "plan for this much device memory; 0 is what is free"},
    heading("Ranks (mpirun, srun and torchrun --no-python are recognised, and need no flag)"),
    {"",    "--gpus",           "N",      &O::gpus,           kTrain, {1, 1024}, "start this many ranks on this host"},
    {"-z",  "--zero-stage",     "0|1|2",  &O::zero_stage,     kRun, {0, 2}, "each rank keeps: everything; its share of the optimizer's state; of the gradients too; unset, the lowest that fits"},
    {"",    "--timeout",        "SECONDS", &O::timeout,       kTrain, {1, 1e6}, "end the job when a rank has waited this long for another"},
    {"-pn", "--processes",      "N",      &O::processes,      kTrain, {1, kMostRanks}, "ranks in all, when they are started by hand"},
    {"-pr", "--rank",           "N",      &O::rank,           kTrain, kCount, "of this process"},
    {"-pg", "--gpus-per-node",  "N",      &O::gpus_per_node,  kTrain, kPositive, "a rank takes the GPU of its number modulo this"},
    {"-pi", "--rendezvous",     "mpi|tcp|fs", &O::rendezvous, kTrain, {}, "how the ranks meet; without MPI, mpi falls back on -pf, -ps or -o; also -pm"},
    {"-pf", "--rendezvous-folder", "DIR", &O::rendezvous_folder, kTrain, {}, "that all ranks share; unset, -o; also -pp"},
    {"-ps", "--rendezvous-address", "HOST[:PORT]", &O::rendezvous_address, kTrain, {}, "where rank 0 listens; the port is 12345 unless given"},
    heading("Other"),
    {"",    "--dry-run",        "",       &O::dry_run,        kTrain, {}, "check the inputs and print the memory plan; needs no GPU with --device-memory"},
    {"",    "--init-only",      "",       &O::init_only,      kTrain | kShared, {}, "build the weights, print the times, and save them if -o is given"},
    {"",    "--help",           "",       &O::help,           kAny, {}, "print this text; so does -h without a number"},
    {"",    "--version",        "",       &O::version,        kAny, {}, "print the version"},
};
// clang-format on

// llm.c's usage text gives these spellings, and its parser the others.
constexpr std::pair<const char*, const char*> kAliases[] = {{"-pm", "-pi"}, {"-pp", "-pf"}};

constexpr const char* kCommandNames[] = {"training", "generate", "eval"};

bool applies_to(const Flag& flag, Command command) { return (flag.use & (1 << int(command))) != 0; }

const Flag& flag_of(const Field& field) {
    return *std::find_if(std::begin(kFlags), std::end(kFlags), [&](const Flag& flag) { return flag.field == field; });
}

// Calls `visit` with the flag's pointer to its member of Options.
template <class Visit>
void with_field(const Flag& flag, Visit visit) {
    std::visit(
        [&](auto field) {
            if constexpr (std::is_member_pointer_v<decltype(field)>) visit(field);
        },
        flag.field);
}

std::vector<std::string> words_of(const Flag& flag) {
    std::vector<std::string> words(1);
    for (const char c : std::string_view(flag.value)) c == '|' ? void(words.emplace_back()) : words.back().push_back(c);
    return words;
}

bool is_heading(const Flag& flag) { return std::holds_alternative<std::monostate>(flag.field); }

std::string names_of(const Flag& flag) {
    return *flag.short_name ? fmt::format("{} ({})", flag.short_name, flag.long_name) : flag.long_name;
}

size_t edit_distance(std::string_view a, std::string_view b) {
    std::vector<size_t> row(b.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char letter : a) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= b.size(); j++) {
            const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + size_t(letter != b[j - 1])});
            diagonal = row[j];
            row[j] = best;
        }
    }
    return row.back();
}

// "wd" for --weight-decay
std::string initials(std::string_view long_name) {
    std::string letters;
    for (size_t i = 2; i < long_name.size(); i++) {
        if (long_name[i - 1] == '-') letters += long_name[i];
    }
    return letters;
}

// Null if half of the name or more would have to change.
const Flag* nearest_flag(const std::string& name) {
    const std::string word = name.substr(std::min(name.find_first_not_of('-'), name.size()), 64);
    const auto distance = [&](const Flag& flag) -> size_t {
        if (is_heading(flag)) return SIZE_MAX;
        const std::string_view long_word = flag.long_name + 2;
        if (word == initials(flag.long_name) || starts_with(word, long_word)) return 0;
        if (word.size() > 2 && long_word.find(word) != std::string::npos) return 1;
        return std::min(edit_distance(word, long_word), edit_distance("-" + word, flag.short_name));
    };
    const Flag* nearest = std::min_element(std::begin(kFlags), std::end(kFlags),
                                           [&](const Flag& a, const Flag& b) { return distance(a) < distance(b); });
    return 2 * distance(*nearest) < word.size() ? nearest : nullptr;
}

const Flag* find_flag(std::string name) {
    for (const auto& [alias, meaning] : kAliases) {
        if (name == alias) name = meaning;
    }
    for (const Flag& flag : kFlags) {
        if (!name.empty() && (name == flag.short_name || name == flag.long_name)) return &flag;
    }
    return nullptr;
}

[[noreturn]] void refuse_unknown(const std::string& name) {
    if (!starts_with(name, "-")) {
        fail_usage(
            "'{}' is not a flag, and generate, eval or inspect must come first; if it came from a pattern such as "
            "data/*.bin, put that in quotes; see --help",
            name);
    }
    const Flag* nearest = nearest_flag(name);
    if (!nearest) fail_usage("unknown flag {}; see --help", name);
    fail_usage("unknown flag {}; the nearest is {}: {}; see --help", name, names_of(*nearest), nearest->help);
}

double parse_number(const Flag& flag, const std::string& text, bool whole) {
    char* end = nullptr;
    const double value = strtod(text.c_str(), &end);
    const bool is_number = !text.empty() && text.find_first_not_of("0123456789+-.eE") == std::string::npos && *end == 0;
    const Limits& r = flag.limits;
    const bool in_range = (value >= r.least && value <= r.most) || (r.automatic && value == -1);
    if (flag.field == Field(&O::zero_stage) && is_number && value == 3) {
        fail_usage(
            "-z (--zero-stage) is '3': -z 3 would shard the weights too, which this trainer does not do; use -z 2, and "
            "--state lean if that is too large");
    }
    if (is_number && in_range && (!whole || value == std::floor(value))) return value;
    fail_usage("{} is '{}', and must be {} from {:.10g} to {:.10g}{}", names_of(flag), text,
               whole ? "a whole number" : "a number", r.least, r.most, r.automatic ? ", or -1" : "");
}

template <class T>
void parse_into(T& field, const Flag& flag, const std::string& text) {
    if constexpr (std::is_same_v<T, std::string>) {
        // An unset shell variable would otherwise turn -o off unnoticed.
        if (text.empty() && flag.field != Field(&O::prompt) && flag.field != Field(&O::system))
            fail_usage("{} is empty; give it a {}, or leave it out", names_of(flag), flag.value);
        field = text;
    } else if (flag.limits.most > 0) {
        field = T(parse_number(flag, text, !std::is_same_v<T, double>));
    } else if (*flag.value) {
        const std::vector<std::string> words = words_of(flag);
        const auto word = std::find(words.begin(), words.end(), text);
        if (word == words.end()) fail_usage("{} is '{}', and must be one of {}", names_of(flag), text, flag.value);
        field = T(word - words.begin());
    } else {
        if (text != "0" && text != "1") fail_usage("{0} is '{1}'; write it alone, or as {0}=0", flag.long_name, text);
        field = T(text == "1");
    }
}

template <class T>
void parse_into(std::optional<T>& field, const Flag& flag, const std::string& text) {
    parse_into(field.emplace(), flag, text);
}

void parse_into(std::vector<std::string>& texts, const Flag& flag, const std::string& text) {
    parse_into(texts.emplace_back(), flag, text);
}

void parse_into(std::vector<MixFlag>& sources, const Flag& flag, const std::string& text) {
    const size_t equals = text.rfind('=');
    if (equals == std::string::npos || equals == 0)
        fail_usage("--mix is '{}', and must be PATTERN=WEIGHT, such as 'books/*_train_*.bin=0.3'", text);
    const std::string pattern = text.substr(0, equals), name = fmt::format("the weight of --mix '{}'", pattern);
    Flag weight = flag;
    weight.long_name = name.c_str();
    sources.push_back({pattern, parse_number(weight, text.substr(equals + 1), false)});
}

void assign(CommandLine& line, const Flag& flag, const std::string& text) {
    with_field(flag, [&](auto field) { parse_into(line.options.*field, flag, text); });
    line.given.insert(&flag);
}

template <class T>
std::string text_of(const T& value, const Flag& flag) {
    if constexpr (std::is_same_v<T, std::string>) {
        return value;
    } else if constexpr (std::is_same_v<T, double>) {
        int digits = 6;  // or as many more as it takes to read back as the same number
        while (digits < 17 && strtod(fmt::format("{:.{}g}", value, digits).c_str(), nullptr) != value) digits++;
        return fmt::format("{:.{}g}", value, digits);
    } else {
        return std::is_enum_v<T> ? words_of(flag)[size_t(value)] : std::to_string(int64_t(value));
    }
}

template <class T>
std::string text_of(const std::optional<T>& value, const Flag& flag) {
    return text_of(value.value_or(T()), flag);
}

std::string text_of(const MixFlag& source, const Flag& flag) {
    return source.pattern + "=" + text_of(source.weight, flag);
}

template <class T>
std::string text_of(const std::vector<T>& values, const Flag& flag) {
    std::string text;
    for (const T& value : values) text += (text.empty() ? "" : " ") + text_of(value, flag);
    return text;
}

// The flag's value if it is given, and its default otherwise.
std::string value_text(const CommandLine& line, const Flag& flag) {
    Options o;
    std::tie(o.model, o.train_data, o.val_data, o.hellaswag_data) =
        std::tuple(kDefaultModel, kDefaultTrainData, kDefaultValData, kDefaultHellaSwag);
    std::tie(o.seed, o.batch, o.seq_len, o.val_batches, o.gpus_per_node) =
        std::tuple(kDefaultSeed, kDefaultBatch, kDefaultSeqLen, kDefaultValBatches, kDefaultGpusPerNode);
    std::tie(o.recompute, o.master_weights, o.processes) = std::tuple(Recompute::Gelu, true, 1);
    std::tie(o.cooldown, o.epochs) = std::tuple(kDefaultCooldown, 1);
    std::string text;
    with_field(flag,
               [&](auto field) { text = text_of((line.given.count(&flag) > 0 ? line.options : o).*field, flag); });
    return text;
}

// Continues `line` with the words of `text`, in a column from `indent` to `width`.
std::string wrap(std::string line, const std::string& text, size_t indent, size_t width) {
    std::string lines;
    for (size_t at = 0; at < text.size();) {
        const std::string word = text.substr(at, text.find(' ', at) - at);
        if (line.size() + 1 + word.size() > width || (at == 0 && line.size() >= indent)) {
            lines += line + "\n";
            line.clear();
        }
        line.resize(std::max(line.size() + 1, indent), ' ');
        line += word;
        at += word.size() + 1;
    }
    return lines + line + "\n";
}

CommandLine parse_flags(const std::vector<std::string>& arguments) {
    CommandLine line;
    Options& options = line.options;
    for (const Command command : {Command::Generate, Command::Eval}) {
        if (!arguments.empty() && arguments[0] == kCommandNames[int(command)]) options.command = command;
    }
    for (size_t i = options.command == Command::Train ? 0 : 1; i < arguments.size(); i++) {
        const std::string& argument = arguments[i];
        const size_t equals = starts_with(argument, "--") ? argument.find('=') : std::string::npos;
        const bool value_follows = i + 1 < arguments.size() && !find_flag(arguments[i + 1]);
        const std::string name = argument == "-h" && !value_follows ? "--help" : argument.substr(0, equals);
        const Flag* flag = find_flag(name);
        if (!flag) refuse_unknown(name);
        if (!applies_to(*flag, options.command)) {
            fail_usage("{} does not apply to {}; see --help", names_of(*flag), kCommandNames[int(options.command)]);
        }

        const bool is_switch = !*flag->value;
        const bool is_data = flag->field == Field(&O::train_data) || flag->field == Field(&O::val_data);
        const std::string earlier = is_data && line.given.count(flag) > 0 ? value_text(line, *flag) : "";
        if (is_switch && equals == std::string::npos) {
            assign(line, *flag, "1");
        } else if (equals != std::string::npos) {
            if (is_switch && !(flag->use & kRecorded)) fail_usage("{} takes no value; write it alone", flag->long_name);
            assign(line, *flag, argument.substr(equals + 1));
        } else if (value_follows) {
            assign(line, *flag, arguments[++i]);
        } else {
            fail_usage("{} needs a value ({}): {}", names_of(*flag), flag->value, flag->help);
        }
        if (!earlier.empty() && earlier != value_text(line, *flag)) {
            notice("{} is repeated, so '{}' replaces '{}'; a pattern or --mix takes several", flag->short_name,
                   value_text(line, *flag), earlier);
        }
    }
    if (options.train_data && !options.mix.empty())
        fail_usage("--mix takes the place of -i; write -i '{0}' as --mix '{0}=WEIGHT'", *options.train_data);
    return line;
}

}  // namespace

CommandLine parse_command_line(const std::vector<std::string>& arguments) {
    CommandLine line = parse_flags(arguments);
    if (line.options.hellaswag_data && line.given.count(&flag_of(&O::hellaswag)) == 0)
        assign(line, flag_of(&O::hellaswag), "1");
    if (line.options.system) assign(line, flag_of(&O::chat), "1");
    return line;
}

bool is_given(const CommandLine& line, const std::string& flag) { return line.given.count(find_flag(flag)) > 0; }

CommandLine with_defaults(CommandLine line, const std::vector<std::string>& arguments) {
    const CommandLine defaults = parse_flags(arguments);
    for (const Flag* flag : defaults.given) {
        if (line.given.insert(flag).second)
            with_field(*flag, [&](auto field) { line.options.*field = defaults.options.*field; });
    }
    return line;
}

std::vector<std::string> settings_to_record(CommandLine line, const RunConfig& run, int64_t steps) {
    if (line.options.mix.empty())
        assign(line, flag_of(&O::train_data), line.options.train_data.value_or(kDefaultTrainData));
    line.options.seq_len = run.shape.T;
    line.options.total_batch = run.tokens_per_step;
    line.options.steps = steps;
    line.given.insert({&flag_of(&O::seq_len), &flag_of(&O::total_batch), &flag_of(&O::steps)});
    if (run.shape.state.is_lean()) assign(line, flag_of(&O::state), "lean");
    std::vector<std::string> settings;
    for (const Flag* flag : line.given) {
        if ((flag->use & kRecorded) && flag->field != Field(&O::mix))
            settings.push_back(flag->long_name + ("=" + value_text(line, *flag)));
    }
    for (const MixFlag& source : line.options.mix) settings.push_back("--mix=" + text_of(source, flag_of(&O::mix)));
    return settings;
}

CommandLine resumed_command_line(const CommandLine& line, const RunRecord& record) {
    if (record.settings.empty()) {
        notice(
            "this checkpoint is llm.c's and records no settings: give the flags of that run, above all -i, -b, -t and "
            "-d");
        return line;
    }
    CommandLine merged = parse_flags(record.settings);
    // -w and --state describe one choice, so either of them, when given, replaces both.
    if (line.options.master_weights.has_value() && merged.given.erase(&flag_of(&O::state)) > 0)
        merged.options.state = StateKind::Auto;
    if (line.options.state == StateKind::Lean && merged.given.erase(&flag_of(&O::master_weights)) > 0)
        merged.options.master_weights.reset();
    // So do -i and --mix.
    if (line.options.train_data && merged.given.erase(&flag_of(&O::mix)) > 0) merged.options.mix.clear();
    if (!line.options.mix.empty() && merged.given.erase(&flag_of(&O::train_data)) > 0)
        merged.options.train_data.reset();
    // A run records the steps that its epochs came to. Only other epochs count them anew.
    if (is_given(line, "--steps") && merged.given.erase(&flag_of(&O::epochs)) > 0) merged.options.epochs.reset();
    if (line.options.epochs && line.options.epochs != merged.options.epochs) merged.options.steps = -1;
    for (const Flag* flag : line.given) {
        const std::string before = value_text(merged, *flag), after = value_text(line, *flag);
        if (before != after && (flag->use & kRecorded))
            notice("{} is now {}; the checkpoint had {}", names_of(*flag), after, before);
        with_field(*flag, [&](auto field) { merged.options.*field = line.options.*field; });
        merged.given.insert(flag);
    }
    return merged;
}

std::vector<std::string> flags_that_ranks_share(const CommandLine& line) {
    std::vector<std::string> flags{line.options.output.empty() ? "no -o" : "-o",
                                   line.options.from.empty() ? "no --from" : "--from"};
    for (const Flag& flag : kFlags) {
        if (flag.use & kShared)
            flags.push_back(line.given.count(&flag) > 0 ? names_of(flag) + " " + value_text(line, flag)
                                                        : "no " + names_of(flag));
    }
    return flags;
}

std::string value_text(Schedule::Kind kind) { return text_of(kind, flag_of(&O::schedule)); }

std::string help_text(const std::string& program, Command command, const Story& story) {
    constexpr size_t kIndent = 32, kWidth = 100;
    const std::string example(story.sizes.example, strchr(story.sizes.example, ' '));
    const std::string training =
        story.from_config ? "Trains or tunes a model of the Llama family.\n\n"
                            "  $ -e SmolLM2-135M -i notes.txt -l 1e-4 -o run\n"
                          : "Trains a GPT-2. Takes the flags and the files of llm.c's train_gpt2cu.\n\n"
                            "  $ -e d12 -i 'data/*_train_*.bin' -j 'data/*_val_*.bin' -b 64 -d 524288 -o run\n";
    std::string models = story.from_config ? "a Hugging Face folder; " : "";
    for (const auto& [name, shape] : story.sizes.names) models += name + " ";
    models += "or any shape, as " + example;
    const std::string introductions[] = {
        training + "  $ -e " + example +
            " -i notes.txt -x 1000 -l 2e-3 -o run\n"
            "  $ -o run -y 1        go on with that run\n"
            "  $ generate --help    continue a prompt\n"
            "  $ eval --help        loss, perplexity and HellaSwag\n"
            "  $ inspect PATH       describe and verify a model, a state, a shard or a run's folder\n",
        "Continues a prompt.\n\n  $ generate -e run --prompt 'Once upon a time' --temperature 0.8 --top-k 50\n",
        "Scores a model on every token of the data (-i or -j) unless -m limits it, and on HellaSwag.\n\n"
        "  $ eval -e run -i held_out.txt --json\n"};
    std::string text, pending_heading;
    for (const char c : introductions[int(command)]) text += c == '$' ? program : std::string{c};
    for (const Flag& flag : kFlags) {
        if (is_heading(flag)) pending_heading = fmt::format("\n{}\n", flag.help);
        if (!applies_to(flag, command)) continue;
        text += std::exchange(pending_heading, "");
        const bool is_required = story.from_config && &flag == &flag_of(&O::model);
        const bool is_all = command == Command::Eval && &flag == &flag_of(&O::val_batches);
        const std::string standard = is_all ? "-1" : *flag.value && !is_required ? value_text({}, flag) : "";
        text += wrap(
            fmt::format("  {:<4}{} {}", flag.short_name, flag.long_name, flag.value),
            flag.help + (&flag == &flag_of(&O::model) ? models : "") + (standard.empty() ? "" : " [" + standard + "]"),
            kIndent, kWidth);
    }
    return text +
           "\nDefaults are in brackets. Exit status: 0 done, 1 failed, 2 bad usage, 128 + N stopped by signal N.\n";
}

}  // namespace llmc
