// Follows a run's validation losses: which step is the best, which --keep-best must save, and when --patience ends.
#pragma once
#include "llmc/train/history.h"
#include "llmc/train/training_data.h"

namespace llmc {

// Whether --patience ends a run once `step` is validated. The best step is all that it needs, and a checkpoint has
// that.
bool exhausts_patience(const Options& options, int64_t step, const Standing& standing);

// Only rank 0 knows the losses from before a resume, so it decides for all.
class BestSteps {
public:
    BestSteps(const RunConfig& run, const TrainingData& data, const RunFolder* folder);

    // As the run starts.
    const Retention& retention() const { return at_start_; }

    // Every rank calls it after each validation.
    void add(int64_t step, double loss);

    bool must_save(int64_t step) const { return step == to_save_; }
    bool out_of_patience() const { return out_of_patience_; }

    // For the DONE file of a checkpoint that is saved now.
    Standing standing(bool only_for_its_loss) const;

    // A finished run's last word: what tuning has gained, and its best step, if that is not simply the last or if
    // --keep-best asks for it.
    void report(int64_t step) const;

private:
    const RunConfig& run_;
    const RunFolder* folder_;
    Retention at_start_;
    Standing standing_;
    std::multiset<double> kept_losses_;  // the lowest --keep-best of those that have a checkpoint
    std::optional<ValidatedStep> first_, latest_;
    int64_t to_save_ = -1;
    bool out_of_patience_ = false;
};

}  // namespace llmc
