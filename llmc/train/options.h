// What the user asked for. llmc/cli/flags.cpp has the flag of each field. A field is optional where it matters whether
// its flag was given.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include "llmc/params/memory_plan.h"
#include "llmc/params/transfer.h"
#include "llmc/train/schedule.h"

namespace llmc {

constexpr const char* kVersion = "0.1.0";

// llm.c's defaults, for the optional fields.
constexpr const char *kDefaultModel = "gpt2_124M_bf16.bin", *kDefaultHellaSwag = "dev/data/hellaswag/hellaswag_val.bin";
constexpr const char* kDefaultTrainData = "dev/data/tinyshakespeare/tiny_shakespeare_train.bin";
constexpr const char* kDefaultValData = "dev/data/tinyshakespeare/tiny_shakespeare_val.bin";
constexpr int64_t kDefaultSeed = 42, kDefaultBatch = 4, kDefaultSeqLen = 1024, kDefaultValBatches = 20,
                  kDefaultGpusPerNode = 8;

// Each lists its values in the order in which the flag lists its words.
enum class Command { Train, Generate, Eval };
enum class OptimizerKind { AdamW, Muon };
enum class SavePrecision { Auto, Fp32, Bf16 };
enum class StateKind { Auto, Full, Lean };
enum class OffloadKind { Auto, None, Optimizer, All };
enum class AttentionKind { Auto, Own };
enum class Tune { On, Off };
enum class RendezvousKind { Mpi, Tcp, Folder };

struct MixFlag {
    std::string pattern;
    double weight;
};

struct Options {
    Command command = Command::Train;

    std::optional<std::string> model, train_data, val_data, hellaswag_data;
    std::vector<MixFlag> mix;
    int64_t lora = 0;
    std::optional<double> lora_alpha;
    double dpo = 0;
    std::string base, tokenizer;
    bool special_tokens = false;
    std::optional<int64_t> seed;

    std::optional<int64_t> batch, seq_len;
    int64_t total_batch = -1, steps = -1, warmup = 0, patience = 0;
    std::optional<double> epochs;
    OptimizerKind optimizer = OptimizerKind::AdamW;
    Schedule::Kind schedule = Schedule::Kind::Cosine;
    double learning_rate = 3e-4, final_fraction = 1, weight_decay = 0, skip_loss = 0, skip_grad = 0;
    double beta1 = 0.9, beta2 = 0.95, epsilon = 1e-8, clip = 1, dropout = 0;
    std::optional<double> cooldown;
    bool overfit = false;

    std::string output, from;
    int64_t save_every = 0, keep = 0, keep_every = 0, keep_best = 0;
    double save_minutes = 0, max_minutes = 0;
    SavePrecision save_precision = SavePrecision::Auto;
    bool resume = false;

    int64_t val_every = 20, sample_every = 20, sample_length = 64, gpu_log_every = -1;
    std::optional<int64_t> val_batches;
    bool hellaswag = false, json = false, per_record = false;

    std::optional<std::string> prompt, system;
    std::string prompts, logits;
    std::vector<std::string> stop;
    int64_t max_tokens = 256, top_k = 0;
    double temperature = 1, top_p = 1, repetition_penalty = 1;
    bool keep_going = false, chat = false;

    std::optional<Recompute> recompute;
    std::optional<bool> master_weights;
    StateKind state = StateKind::Auto;
    OffloadKind offload = OffloadKind::Auto;
    bool tf32 = true, fp8 = false;
    int64_t gelu_fusion = -1;
    Tune tune = Tune::On;
    AttentionKind attention = AttentionKind::Auto;
    Staging staging = Staging::Auto;
    double host_memory = 0, device_memory = 0;

    int64_t gpus = 1;
    double timeout = 600;
    std::optional<int64_t> zero_stage, processes, rank, gpus_per_node;
    RendezvousKind rendezvous = RendezvousKind::Mpi;
    std::string rendezvous_folder, rendezvous_address;

    bool dry_run = false, init_only = false, help = false, version = false;
};

}  // namespace llmc
