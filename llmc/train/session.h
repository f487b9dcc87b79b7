// Everything that surrounds a training step: signals, agreement among ranks, divergence, tuning, logs, and when to
// save. Whatever is labelled with a step sees the weights after that many steps.
#pragma once
#include "llmc/checkpoint/writer.h"
#include "llmc/data/prefetcher.h"
#include "llmc/infer/sampler.h"
#include "llmc/train/best_steps.h"
#include "llmc/train/interrupts.h"
#include "llmc/train/reporter.h"
#include "llmc/train/training_data.h"

namespace llmc {

class Session {
public:
    // `start` is the record of where the run stands, and `launch_time` is by now(). `folder` is null without -o.
    Session(const RunConfig& run, TrainingData& data, Comm& comm, Replica& replica, RunFolder* folder, RunRecord start,
            double launch_time);

    // Runs the model's training loop. A signal, the clock or bad data ends the run, but saves it first.
    void run();

    bool time_to_validate() const { return !record_.evaluated; }
    bool time_to_save() const;
    bool time_to_sample() const;
    bool finished() const { return record_.step >= data_.schedule.steps || best_.out_of_patience(); }
    bool diverged() const { return steps_taken_ > 0 && guard_.diverged(); }

    void validate();
    void save();
    void sample();

    const Options& options() const { return run_.options; }
    int64_t step() const { return record_.step; }
    int64_t tokens_per_step() const { return run_.tokens_per_step; }
    int64_t micro_batches() const { return batches_.micro_batches(); }
    float learning_rate() const { return data_.schedule.rate(step()); }
    RoundingKey rounding() const { return update_key(run_.seed, step(), run_.layout.tensor_kinds()); }

    // A step makes these calls in this order.
    void begin_step();
    std::pair<Batch, MicroBatch> micro_batch(int64_t index);
    std::array<double, 2> sum_over_ranks(const std::array<double, 2>& totals);
    // On all ranks, and 1 if there are none. With --dpo, a pair is one target.
    int64_t targets_in_step() const { return std::max<int64_t>(targets_, 1); }
    bool accepts_update(float loss, float norm);
    void end_step();

private:
    bool due(int64_t interval) const { return finished() || (interval > 0 && step() > 0 && step() % interval == 0); }
    RoundingKey step_key() const { return RoundingKey().with(run_.seed).with(step()); }
    bool save_is_due() const;
    void note_whether_evaluation_is_due();
    void check_final_weights();
    void require_identical_replicas();
    void write_checkpoint(bool last);

    const RunConfig& run_;
    TrainingData& data_;
    Comm& comm_;
    Replica& replica_;
    ProcessGroup& group_ = run_.group;
    RunRecord record_;  // with the arrays, this is all that a checkpoint holds
    RunFolder* folder_;
    BestSteps best_;
    CheckpointWriter checkpoints_;
    std::optional<LogFiles> logs_;  // on rank 0, with -o
    Reporter report_;
    Interrupts interrupts_;
    Prefetcher batches_{*data_.train, run_.shape.B, group_.world()};
    UpdateGuard guard_{run_.options.skip_loss, run_.options.skip_grad, record_.guard};
    int64_t first_bad_step_ = step() - record_.guard.non_finite_steps;  // no finite loss has been seen since
    int64_t steps_taken_ = 0;                                           // by this process
    int64_t targets_ = 0;  // in this step: on this rank until sum_over_ranks, and then on all
    StepResult result_;
    double step_start_ = 0;
    std::optional<ProcessGroup::Waiting> waiting_;
    std::optional<ProfiledRange> step_range_;
};

// Gives the model the kernels that its checkpoint `recorded`, or else those in the cache on disk, or else the fastest.
// Other kernels would change the last digits. Rank 0 decides for all.
Tuning choose_kernels(const RunConfig& run, Replica& replica, const std::string& machine, const Tuning& recorded);

// Before the slow work: rank 0 locks the folder, and the other ranks check that they see the same one.
// Every rank proves that it can save there.
void claim_folder(RunFolder& folder, ProcessGroup& group);

// After it, when nothing is left to refuse: rank 0 sets aside what is not this run's, with the checkpoints of the
// `damaged` steps, and copies the tokenizer in.
void tidy_folder(const RunFolder& folder, const RunConfig& run, const std::vector<int64_t>& damaged,
                 const Tokenizer& tokenizer);

// Before each save, on rank 0: puts back the folder, its lock, its logs and its tokenizer, if any has been removed.
// Another run that has used the folder's name since is set aside.
void restore_folder(RunFolder& folder, const RunConfig& run, LogFiles& logs, const Tokenizer& tokenizer);

}  // namespace llmc
