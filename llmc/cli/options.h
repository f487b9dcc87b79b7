// The command line. The defaults are here; options.cpp has one row for each flag.
#pragma once
#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace llmc {

constexpr const char* kVersion = "0.1.0";

enum class Command { Train, Generate, Eval };

struct Options {
    Command command = Command::Train;

    std::string train_data = "dev/data/tinyshakespeare/tiny_shakespeare_train.bin";
    std::string val_data = "dev/data/tinyshakespeare/tiny_shakespeare_val.bin";
    std::string model = "gpt2_124M_bf16.bin";
    std::string tokenizer;
    int64_t seed = 42;

    std::string output;
    int64_t save_every = 0, keep = 0, keep_every = 0, resume = 0;
    double save_minutes = 0, max_minutes = 0;
    std::string save_precision = "auto";

    int64_t batch = 4, seq_len = 1024, total_batch = -1, steps = -1;
    std::string schedule = "cosine", optimizer = "adamw";
    double learning_rate = 3e-4, final_fraction = 1, weight_decay = 0, skip_loss = 0, skip_grad = 0;
    int64_t warmup = 0, overfit = 0;

    int64_t val_every = 20, val_batches = 20, sample_every = 20, sample_length = 64, hellaswag = 0, gpu_log_every = -1;

    std::string hellaswag_data = "dev/data/hellaswag/hellaswag_val.bin";

    std::string prompt, logits;
    int64_t max_tokens = 256, top_k = 0;
    double temperature = 1, top_p = 1;
    bool keep_going = false, json = false;

    int64_t tf32 = 1, master_weights = 1, gelu_fusion = -1, recompute = 1;
    std::string state = "auto", attention = "auto", staging = "auto", tune = "on";
    bool fp8 = false;
    double host_memory = 0, device_memory = 0;

    int64_t zero_stage = 0, processes = 1, rank = 0, gpus_per_node = 8, gpus = 1;
    double timeout = 600;
    std::string rendezvous = "mpi", rendezvous_folder, rendezvous_address;

    bool dry_run = false, init_only = false, help = false, version = false;

    // The long names of the flags that the user wrote.
    std::set<std::string> given;
    bool has(const char* long_name) const { return given.count(long_name) > 0; }
};

// An unknown flag, or a value that is not wholly of the flag's kind and range, is a usage error.
Options parse_options(const std::vector<std::string>& arguments);

// For a flag with a choice of words. Parsing has already checked that the word is one of these.
template <class T>
T meaning_of(const std::string& word, std::initializer_list<std::pair<const char*, T>> meanings) {
    return std::find_if(meanings.begin(), meanings.end(), [&](const auto& m) { return word == m.first; })->second;
}

// The given flags that describe the run, not this machine or this launch, as arguments.
std::vector<std::string> run_settings(const Options& options);

// Every flag that must be the same on all ranks, with its value. Paths may differ from host to host.
std::vector<std::string> flags_that_ranks_share(const Options& options);

// `recorded`, with the flags that `given` has in their place. Reports each setting of the run that changes.
Options overlay(Options recorded, const Options& given);

void reset_flag(Options& options, const char* long_name);

std::string help_text(const std::string& program, Command command);

}  // namespace llmc
