// From flags to a checked job. Everything that can be refused is refused here, before the slow work.
#pragma once
#include <optional>
#include <string>

#include "llmc/cli/options.h"
#include "llmc/data/loader.h"
#include "llmc/data/tokenizer.h"
#include "llmc/model/memory_plan.h"
#include "llmc/model/model_file.h"
#include "llmc/model/transfer.h"
#include "llmc/train/model_saver.h"
#include "llmc/train/schedule.h"

namespace llmc {

// What -e names.
struct ModelSource {
    explicit ModelSource(const std::string& name);

    std::optional<ModelFile> file;  // absent for a descriptor
    ParameterLayout layout;
};

// The flags, checked against each other and against the model.
struct Job {
    Job(Options options, DType precision);

    int64_t micro_batches() const { return tokens_per_step / (shape.B * shape.T); }

    // Settles --state auto, and fails unless the run fits. --dry-run gets the plan printed first.
    void fit_memory(const Planner& planner, int64_t free_bytes);

    void require_room_for_weights(int64_t free_bytes) const;

    ModelSaver open_output() const { return {options.output, save_precision, retention}; }

    // Without a GPU, --dry-run can still plan for one.
    bool needs_device() const { return !options.dry_run || options.device_memory == 0; }

    Options options;
    DType precision, save_precision;
    ModelSource model;
    RunShape shape;
    int64_t tokens_per_step;
    TransferSettings transfer;
    Retention retention;
    MemoryPlan memory;
};

// The job's data, opened and checked.
struct JobData {
    static JobData open(const Job& job);

    // A dry run without -i asks about memory only.
    static bool wanted(const Job& job);

    TrainLoader train;
    std::optional<ValidationLoader> validation;
    std::optional<Tokenizer> tokenizer;  // absent when sampling is off
    Schedule schedule;
};

void print_settings(const Job& job, const JobData& data, const std::string& device, const std::string& libraries);

}  // namespace llmc
