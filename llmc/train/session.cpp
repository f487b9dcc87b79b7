#include "llmc/train/session.h"

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "llmc/ranks/rendezvous.h"
#include "llmc/train/mfu.h"
#include "llmc/train/run_log.h"

namespace llmc {
namespace {

std::optional<LogFiles> open_logs(const RunConfig& run, const RunFolder* folder) {
    if (!folder || !run.group.is_root()) return std::nullopt;
    const auto open = [&](const std::string& path) {
        return run.own_checkpoint()
                   ? reopen_log(path, run.resumed->state.record.step, run.resumed->state.record.evaluated)
                   : File::create(path);
    };
    return LogFiles{LogFile(open(folder->log_path())), LogFile(open(folder->metrics_path()))};
}

CheckpointWriter::Settings writer_settings(const RunConfig& run, RunFolder* folder, const Retention& retention) {
    return {folder,       run.save_precision,   retention,
            run.transfer, run.own_checkpoint(), run.shape.state.offload != Offload::None};
}

}  // namespace

Session::Session(const RunConfig& run, TrainingData& data, Comm& comm, Replica& replica, RunFolder* folder,
                 RunRecord start, double launch_time)
    : run_(run),
      data_(data),
      comm_(comm),
      replica_(replica),
      record_(std::move(start)),
      folder_(folder),
      best_(run, data, folder),
      checkpoints_(writer_settings(run, folder, best_.retention()), comm, run.sharding, replica.arrays()),
      logs_(open_logs(run, folder)),
      report_(data.schedule.steps, run.tokens_per_step,
              seconds_at_peak(comm.device().name(), run.precision, run.start.computed(), run.start.base.has_value(),
                              run.shape.T, run.tokens_per_step / run.group.size()),
              logs_ ? &*logs_ : nullptr),
      interrupts_(run.group, launch_time, run.options.save_minutes, run.options.max_minutes) {
    record_.warms_up = data.schedule.warmup_steps > 0 || run.options.warmup <= 0;
    if (logs_ && !run.parent.empty()) report_.parent(step(), std::filesystem::proximate(run.parent, folder->path()));
    record_.traits = run.traits;
    checkpoints_.warn_if_disk_is_small(step(), data.schedule.steps);
    note_whether_evaluation_is_due();
}

void Session::run() {
    try {
        run_.story.train(replica_, *this);
    } catch (const Stopped&) {
        waiting_.reset();
        group_.barrier();  // until then, the last update may still be on its way to another rank
        write_checkpoint(true);
        throw;
    } catch (const DataError&) {
        waiting_.reset();
        write_checkpoint(true);
        throw;
    }
    if (!guard_.healthy()) checkpoints_.fail_diverged(first_bad_step_, data_.schedule.steps);
    checkpoints_.confirm();
    if (!group_.alone()) notice("all {} ranks ended with identical weights", group_.size());
    report_.finish();
    best_.report(step());
}

// --keep-best can only judge a checkpoint whose step was validated.
void Session::note_whether_evaluation_is_due() {
    const Options& o = run_.options;
    if (step() > 0 && !due(o.val_every) && !(o.keep_best > 0 && due(o.save_every))) record_.evaluated = true;
}

void Session::validate() {
    const auto losses = [&](const Batch& batch) {
        interrupts_.check_signals();
        return replica_.losses(batch);
    };
    Score all;
    std::optional<Preferences> preferences;
    if (run_.options.dpo > 0) preferences.emplace();
    double weights = 0;
    std::vector<std::pair<std::string, Score>> sources;
    for (const ValidationSet& set : data_.validation) weights += set.weight;
    for (ValidationSet& set : data_.validation) {
        const PairScore pairs = preferences ? score_pairs(losses, set.loader, record_.reference, run_) : PairScore();
        const Score one = preferences ? Score{pairs.loss, 0, NAN, NAN}
                                      : score(losses, set.loader, data_.tokenizer, run_.shape.B, group_);
        if (preferences && set.weight > 0) preferences->add(pairs.preferences, set.weight / weights);
        if (!set.source.empty()) sources.emplace_back(set.source, one);
        for (double Score::*mean : {&Score::loss, &Score::text_loss, &Score::bytes})
            all.*mean += set.weight > 0 ? one.*mean * (set.weight / weights) : 0;
    }
    if (!data_.validation.empty()) {
        report_.validation(step(), all, sources, preferences);
        // As the log has it, so that a resumed run ranks the steps alike.
        const double logged = std::isfinite(all.loss) ? std::stod(json_number(all.loss)) : NAN;
        best_.add(step(), logged);
        if (run_.options.keep_best > 0 && std::isfinite(logged)) checkpoints_.note_validation(step(), logged);
    }
    if (data_.hellaswag && due(run_.options.val_every)) {
        const int64_t correct = data_.hellaswag->count_correct(losses, run_.shape.B * run_.shape.T, group_.world());
        report_.hellaswag(step(), int64_t(group_.sum({double(correct)})[0]), data_.hellaswag->examples());
    }
    record_.evaluated = true;
}

bool Session::save_is_due() const { return due(run_.options.save_every) || interrupts_.save_wanted(); }

bool Session::time_to_save() const {
    return finished() || (guard_.healthy() && (save_is_due() || best_.must_save(step())));
}

void Session::save() {
    if (finished()) check_final_weights();
    if (folder_ || finished()) write_checkpoint(finished());
    interrupts_.saved();
}

void Session::write_checkpoint(bool last) {
    require_identical_replicas();
    checkpoints_.wait();
    try {
        group_.share_errors<Error>([&] {
            if (!logs_) return;
            restore_folder(*folder_, run_, *logs_, data_.tokenizer);
            report_.flush_logs();
        });
    } catch (const Error& error) {
        if (last) throw;
        return notice("step {} was not saved, and training goes on: {}", step(), error.what());
    }
    if (last) return checkpoints_.save_last(record_, best_.standing(false));
    // A model that is there already, as after --init-only, is the user's to keep.
    checkpoints_.save_in_background(record_, best_.standing(!save_is_due() && !exists(folder_->model_path(step()))));
}

// No later step will show whether the last update was sound, so one more batch does.
void Session::check_final_weights() {
    const std::vector<float> losses = replica_.losses(batches_.take(std::max(step() - 1, record_.order.first_step), 0));
    group_.share_errors<DataError>([&] { batches_.throw_if_failed(); });
    guard_.observe_final_loss(group_.sum({std::accumulate(losses.begin(), losses.end(), 0.0)})[0]);
}

// The step that a run resumes at has had its sample.
bool Session::time_to_sample() const {
    const int64_t interval = run_.options.sample_every;
    return interval > 0 && due(interval) && (steps_taken_ > 0 || finished()) && group_.is_root();
}

void Session::sample() {
    const auto next_logits = [&](const std::vector<int32_t>& tokens, int64_t past) {
        interrupts_.check_signals();
        return replica_.next_logits(tokens, past);
    };
    print_sample(next_logits, data_.tokenizer, run_.options.sample_length, run_.shape.window);
}

void Session::begin_step() {
    if (steps_taken_ > 0) interrupts_.check_signals_and_clock();  // so that every run makes progress
    interrupts_.begin_training();
    step_start_ = now();
    step_range_.emplace("step");
    targets_ = 0;
}

std::pair<Batch, MicroBatch> Session::micro_batch(int64_t index) {
    waiting_.reset();             // a rank that is stuck on its disk is late, and must not count as waiting for others
    interrupts_.check_signals();  // the weights have not changed yet, so the step can be abandoned
    Batch batch = batches_.take(step(), index);
    look_up_references(batch, record_.reference);
    targets_ += batch.pairs.empty()
                    ? batch.B * batch.T - std::count(batch.targets.begin(), batch.targets.end(), Batch::kNoTarget)
                    : int64_t(batch.pairs.size());
    waiting_.emplace(group_);
    const RoundingKey key = step_key().with(kFirstMicroBatchKey + index * group_.size() + group_.rank());
    const Dropout dropout = Dropout::of(run_.options.dropout, step_key().with(RoundedBuffer::Dropout),
                                        batches_.first_row(index) * run_.shape.T);
    return {std::move(batch), MicroBatch{key, index == 0, index == micro_batches() - 1, false, dropout}};
}

// The same exchange tells every rank whether any has met bad data, a signal or the clock.
std::array<double, 2> Session::sum_over_ranks(const std::array<double, 2>& totals) {
    const std::vector<double> sums = group_.sum(
        {totals[0], totals[1], double(batches_.has_failed() || interrupts_.has_request()), double(targets_)});
    targets_ = int64_t(sums[3]);
    if (sums[2] > 0) {
        group_.share_errors<DataError>([&] { batches_.throw_if_failed(); });
        interrupts_.agree();
    }
    return {sums[0], sums[1]};
}

bool Session::accepts_update(float loss, float norm) {
    result_ = {loss, norm, learning_rate(),
               targets_ > 0 ? guard_.judge(loss, norm) : Verdict{NAN, NAN, "a step without targets"}};
    if (run_.options.dpo > 0)
        result_.preferences = mean_over_ranks(replica_.take_preferences(), double(targets_), group_);
    if (result_.verdict.apply()) checkpoints_.before_update();
    return result_.verdict.apply();
}

void Session::end_step() {
    comm_.device().synchronize();
    waiting_.reset();
    step_range_.reset();
    result_.seconds = now() - step_start_;
    report_.step(record_.step++, result_);
    record_.traits.note_step(run_.layout.shape(), run_.shape.T, data_.masked);
    steps_taken_++;
    record_.evaluated = false;
    note_whether_evaluation_is_due();
    if (run_.options.gpu_log_every > 0 && step() % run_.options.gpu_log_every == 0)
        report_.gpu(comm_.device().telemetry());
    if (guard_.diverged()) return;
    if (guard_.healthy()) {
        first_bad_step_ = step();
        checkpoints_.confirm();  // the newest checkpoint has been trained from, so older ones may go
    }
    // Ranks must stop together, and from here on they do different work, such as sampling.
    if (!group_.alone()) interrupts_.check_signals();
}

// The ranks' weights should agree bit for bit. If they do not, the hardware is faulty or not all alike.
void Session::require_identical_replicas() {
    if (group_.alone()) return;
    const Range indices{0, run_.layout.parameter_count()};
    comm_.device().synchronize();
    Download source(&comm_.device(), run_.layout, replica_.arrays().weights, run_.sharding.all(), run_.precision);
    Checksum checksum;
    for (int64_t at = 0; at < indices.end; at += kBlockElements) {
        const Array values = source.read(indices.intersect({at, at + kBlockElements}));
        checksum.add(values.data, values.bytes());
    }
    const std::string odd_ranks =
        group_.exchange(std::to_string(checksum.value()), [](const std::vector<std::string>& all) {
            std::vector<int64_t> different;
            for (size_t rank = 1; rank < all.size(); rank++) {
                if (all[rank] != all[0]) different.push_back(int64_t(rank));
            }
            return different.empty() ? "" : name_ranks(different);
        });
    if (odd_ranks.empty()) return;
    fail(
        "{} ended with other weights than rank 0 at step {}, which is therefore not saved; check those GPUs, and go on "
        "from the last checkpoint with -y 1",
        odd_ranks, step());
}

}  // namespace llmc
