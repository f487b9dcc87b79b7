#include "llmc/checkpoint/writer.h"

#include <algorithm>
#include <utility>

namespace llmc {

CheckpointWriter::CheckpointWriter(const Settings& settings, Comm& comm, const Sharding& sharding,
                                   const OptimizerArrays& a)
    : settings_(settings),
      device_(comm.device()),
      group_(comm.group()),
      sharding_(sharding),
      durable_step_(settings.resumed_step),
      prune_due_(settings.resumed_step.has_value()) {
    const bool wants_master = a.master && settings.model_dtype == DType::FP32;
    if (wants_master && sharding.stage() > 0) {
        notice(
            "with -z {} no rank has all the FP32 master weights, so the model file holds BF16 values in FP32; -z 0 "
            "saves the masters",
            sharding.stage());
    }
    Device* const state_device = settings.offloaded ? nullptr : &device_;
    const NamedArray weights{kWorkingWeights, a.weights, &sharding.all(), &device_};
    const NamedArray master{kMasterWeights, a.master, &sharding.state(), state_device};
    if (group_.is_root()) arrays_.push_back(wants_master && sharding.stage() == 0 ? master : weights);
    arrays_.push_back({kFirstMoments, a.m, &sharding.state(), state_device});
    arrays_.push_back({kSecondMoments, a.v, &sharding.state(), state_device});
    if (a.master) arrays_.push_back(master);
    if (settings.model_dtype != a.weights.dtype) arrays_.push_back(weights);
}

// The size of the model file, and of a state file that holds that many elements of each array.
int64_t CheckpointWriter::file_bytes(int64_t state_elements) const {
    const int64_t parameters = sharding_.layout().parameter_count();
    int64_t bytes = parameters * size_of(settings_.model_dtype);
    for (size_t i = 1; i < arrays_.size(); i++)
        bytes += std::min(state_elements, parameters) * size_of(arrays_[i].values.dtype);
    return bytes;
}

void CheckpointWriter::warn_if_disk_is_small(int64_t step, int64_t last_step) const {
    const RunFolder* folder = settings_.folder;
    if (!folder || !group_.is_root()) return;
    const int64_t bytes = file_bytes(INT64_MAX);
    // The checkpoints that are here already will be pruned to make room.
    const auto here = std::min(int64_t(folder->contents().complete.size()), settings_.retention.keep);
    const int64_t at_once = std::max<int64_t>(settings_.retention.most_at_once(step, last_step) - here, 1);
    const int64_t free = free_disk_bytes(folder->path());
    if (free / bytes >= at_once) return;
    notice(
        "the disk of '{}' may fill up: it has {} free, and this run needs room for {} checkpoints of {}; free some "
        "space, or keep fewer with -nk",
        folder->path(), format_bytes(free), at_once, format_bytes(bytes));
}

// Runs `work` on rank 0. If it fails, every rank throws.
void CheckpointWriter::on_root(const std::function<void()>& work) {
    group_.share_errors<Error, std::exception>(
        [&] {
            if (group_.is_root()) work();
        },
        Channel::Saving);
}

// It fails on every rank or on none. A save beside the training shows no progress.
void CheckpointWriter::write(const RunRecord& record, bool in_foreground, const std::vector<NamedArray>& arrays) {
    RunFolder& folder = *settings_.folder;
    std::optional<ProcessGroup::Waiting> waiting;
    if (in_foreground) waiting.emplace(group_);
    on_root([&] {
        if (prune_first_) prune();
        folder.begin(record.step, group_.size());
    });
    const auto write_files = [&] {
        Progress progress("saving", file_bytes(sharding_.owned().size()), in_foreground ? stderr : nullptr);
        std::optional<ModelChecksums> model;
        if (group_.is_root()) {
            Download weights(arrays[0].device, sharding_.layout(), arrays[0].values, sharding_.all(),
                             settings_.model_dtype);
            model = save_model(folder.model_path(record.step), weights, progress, record.traits);
        }
        save_state(folder.state_path(record.step, group_.rank()), record, model, sharding_,
                   {arrays.begin() + int(group_.is_root()), arrays.end()}, progress);
    };
    group_.share_errors<Error, std::exception>(write_files, Channel::Saving);
    on_root([&] {
        folder.sync_logs();
        folder.commit(record.step, marker_text_);
    });
    durable_step_ = record.step;
    prune_due_ = true;
}

// Copies what this rank will write. Empty if the host has no room for that. The buffer is kept, so only the first save
// pays for its pages.
std::vector<NamedArray> CheckpointWriter::take_snapshot() {
    const auto to_write = [&](size_t i) { return i == 0 && group_.is_root() ? &sharding_.all() : &sharding_.owned(); };
    int64_t bytes = 0;
    for (size_t i = 0; i < arrays_.size(); i++) bytes += to_write(i)->size() * size_of(arrays_[i].values.dtype);
    if (!snapshot_) {
        if (bytes == 0 || bytes > std::min(settings_.transfer.host_allowance(), available_host_memory())) return {};
        snapshot_.emplace(device_, bytes, "a checkpoint's copy");
        if (!Device::is_host()) snapshot_->touch();
        snapshot_->pin();
    }
    std::vector<NamedArray> copies;
    std::byte* next = snapshot_->data();
    for (size_t i = 0; i < arrays_.size(); i++) {
        const auto& [name, values, held, device] = arrays_[i];
        const Array copy{next, values.dtype, to_write(i)->size()};
        for (const Range& range : to_write(i)->ranges()) {
            const Array part = held->part_of(values, range);
            device->download(to_write(i)->part_of(copy, range).data, part.data, part.bytes());
        }
        copies.push_back({name, copy, to_write(i), nullptr});
        next += copy.bytes();
    }
    return copies;
}

// False if there is nothing to save.
bool CheckpointWriter::begin_saving(const RunRecord& record, const Standing& standing) {
    if (!settings_.folder) return false;
    wait();
    for (const auto& [step, loss] : std::exchange(new_losses_, {})) settings_.retention.losses[step] = loss;
    if (durable_step_ == record.step) return false;
    marker_text_ = standing.text();
    if (standing.only_for_its_loss) settings_.retention.only_for_their_loss.insert(record.step);
    prune_first_ = std::exchange(confirmed_, false) && prune_due_;
    device_.synchronize();
    return true;
}

void CheckpointWriter::save_in_background(const RunRecord& record, const Standing& standing) {
    const double start = now();
    if (!begin_saving(record, standing)) return;
    const std::vector<NamedArray> copies = settings_.offloaded ? std::vector<NamedArray>() : take_snapshot();
    const bool in_foreground = copies.empty() && !settings_.offloaded;
    reads_live_arrays_ = settings_.offloaded;
    held_up_since_ = in_foreground ? now() : 0;
    const auto work = [this, record, copies, in_foreground, start, copying = now() - start] {
        try {
            write(record, in_foreground, copies.empty() ? arrays_ : copies);
            const double since = held_up_since_;
            notice("saved step {} in {:.2f} s; training paused for {:.2f} s", record.step, now() - start,
                   copying + (since > 0 ? now() - since : 0));
        } catch (const std::exception& error) {
            notice("step {} was not saved; earlier checkpoints are kept, and training goes on: {}", record.step,
                   error.what());
            try {
                if (group_.is_root()) settings_.folder->remove(record.step);
            } catch (const Error&) {  // its marker lets a later pruning finish the job
            }
        }
    };
    if (in_foreground) return work();
    worker_ = std::async(std::launch::async, work);
}

void CheckpointWriter::before_update() {
    if (!reads_live_arrays_) return;
    held_up_since_ = now();
    wait();
}

void CheckpointWriter::save_last(const RunRecord& record, const Standing& standing) {
    const double start = now();
    if (!begin_saving(record, standing)) {
        // The step may have been saved in the middle of the validation that found it the best.
        return on_root([&] {
            if (settings_.folder && standing.best && standing.best->step == record.step)
                write_file(settings_.folder->done_path(record.step), standing.text());
        });
    }
    try {
        write(record, true, arrays_);
    } catch (const Error&) {
        // If only the state failed, the model file is what the run was for, and must never count as a leftover.
        on_root([&] { settings_.folder->release(record.step); });
        throw;
    }
    notice("saved step {} in {:.2f} s, in '{}'", record.step, now() - start, settings_.folder->path());
}

// Removing tens of gigabytes takes seconds, so that too happens beside the training.
void CheckpointWriter::confirm() {
    confirmed_ = true;
    if (worker_.valid() && worker_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
    wait();
    if (std::exchange(prune_due_, false) && group_.is_root())
        worker_ = std::async(std::launch::async, [this] { prune(); });
}

void CheckpointWriter::fail_diverged(int64_t first_bad_step, int64_t last_step) {
    wait();
    on_root([&, folder = settings_.folder] {
        if (!folder) return;
        std::vector<int64_t> steps = folder->contents().complete;
        // The only checkpoint stays, unless it would pass for a finished run.
        const bool keep_oldest = !steps.empty() && steps[0] < last_step;
        steps.erase(steps.begin(), std::lower_bound(steps.begin() + int(keep_oldest), steps.end(), first_bad_step));
        if (!steps.empty())
            notice("the checkpoints of the diverged weights are now in '{}'", folder->set_aside(steps, "diverged"));
    });
    fail(
        "training diverged at step {}: the loss or the gradient is NaN or infinite. No such update was applied, and "
        "no checkpoint was removed since; go on (-y 1) or start again with a lower -l or a longer -u",
        first_bad_step);
}

void CheckpointWriter::prune() const {
    try {
        settings_.folder->prune(settings_.retention);
    } catch (const std::exception& error) {
        notice("an old checkpoint stays: {}", error.what());
    }
}

void CheckpointWriter::wait() {
    if (!worker_.valid()) return;
    const ProcessGroup::Waiting waiting(group_);
    reads_live_arrays_ = false;
    worker_.get();
}

}  // namespace llmc
