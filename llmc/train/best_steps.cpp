#include "llmc/train/best_steps.h"

#include <cmath>

namespace llmc {
namespace {

// Names play no part, and neither does the order of a mix's sources.
std::string validation_digest(const TrainingData& data) {
    std::multiset<std::string> sets;
    for (const ValidationSet& set : data.validation) {
        if (set.weight == 0) continue;
        sets.insert(fmt::format("{} {} {} {};", digest(bytes_of(set.loader.corpus().fingerprints())), set.weight,
                                set.loader.T(), set.loader.total_targets()));
    }
    std::string all;
    for (const std::string& set : sets) all += set;
    return all.empty() ? "" : digest(all);
}

}  // namespace

bool exhausts_patience(const Options& o, int64_t step, const Standing& standing) {
    return o.patience > 0 && o.val_every > 0 && step % o.val_every == 0 && standing.best &&
           step - standing.best->step >= o.patience * o.val_every;
}

BestSteps::BestSteps(const RunConfig& run, const TrainingData& data, const RunFolder* folder)
    : run_(run), folder_(folder), at_start_(retention_of(run.options, nullptr)) {
    if (!run.group.is_root()) return;
    const std::string validation = validation_digest(data);
    standing_.validation = validation;
    const std::optional<int64_t> step = run.own_checkpoint();
    if (!step) return;

    standing_ = read_standing(folder->done_path(*step)).value_or(standing_);
    if (!validation.empty() && !standing_.validation.empty() && validation != standing_.validation) {
        notice(
            "validation has changed, so its losses do not compare with earlier ones, and the best step is sought anew");
        standing_ = {std::nullopt, validation, *step + int64_t(run.resumed->state.record.evaluated)};
        return;
    }
    if (!validation.empty()) standing_.validation = validation;
    const std::map<int64_t, double> losses = validation_losses(*folder, *step);
    if (!losses.empty()) first_ = {losses.begin()->first, losses.begin()->second};
    standing_.best = lowest_of(losses);
    at_start_ = retention_of(run.options, folder);
    for (const int64_t kept : at_start_.best_of(folder->contents().complete)) {
        if (kept < *step || run.resumed->state.record.evaluated) kept_losses_.insert(at_start_.losses.at(kept));
    }
}

void BestSteps::add(int64_t step, double loss) {
    const auto wanted = size_t(run_.options.keep_best);
    bool saves = false;
    if (std::isfinite(loss)) {
        latest_ = {step, loss};
        if (!first_) first_ = latest_;
        if (!standing_.best || loss < standing_.best->loss) standing_.best = latest_;
        saves = wanted > 0 && (kept_losses_.size() < wanted || loss < *kept_losses_.rbegin());
    }
    if (saves) kept_losses_.insert(loss);
    if (kept_losses_.size() > wanted) kept_losses_.erase(std::prev(kept_losses_.end()));
    if (wanted > 0 && !run_.group.broadcast(saves ? "save" : "").empty()) to_save_ = step;
    if (run_.options.patience > 0)
        out_of_patience_ =
            !run_.group.broadcast(exhausts_patience(run_.options, step, standing_) ? "stop" : "").empty();
}

Standing BestSteps::standing(bool only_for_its_loss) const {
    Standing now = standing_;
    now.only_for_its_loss = only_for_its_loss;
    return now;
}

void BestSteps::report(int64_t step) const {
    const std::optional<ValidatedStep>& best = standing_.best;
    if (!best || !first_ || !latest_) return;
    const Options& o = run_.options;
    if (out_of_patience_) {
        say_aside("--patience {} ends the run at step {}: the val loss has not improved since step {}\n", o.patience,
                  step, best->step);
    }
    if ((run_.start.base || o.dpo > 0) && first_->step < latest_->step) {
        say_aside("held-out loss: {:f} at step {}, and {:f} at step {}\n", first_->loss, first_->step, latest_->loss,
                  latest_->step);
    }
    if (best->step == latest_->step && o.keep_best == 0) return;
    const bool kept = folder_ && exists(folder_->model_path(best->step));
    say_aside("best val loss {:f} at step {}{}; {}\n", best->loss, best->step,
              best->step == latest_->step ? "" : fmt::format(", and the run ended at {:f}", latest_->loss),
              kept ? fmt::format("that model is '{}@best'", printable(folder_->path()))
                   : "that model was not kept, as --keep-best 1 with -o would have");
}

}  // namespace llmc
