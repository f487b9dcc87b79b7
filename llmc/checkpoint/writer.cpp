#include "llmc/checkpoint/writer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "llmc/base/parallel.h"

namespace llmc {

CheckpointWriter::CheckpointWriter(const Settings& settings, Device& device, const ParameterLayout& layout,
                                   const TrainedArrays& a)
    : settings_(settings),
      device_(device),
      layout_(layout),
      arrays_{{"model", a.master && settings.model_dtype == DType::FP32 ? a.master : a.weights},
              {kFirstMoments, a.m},
              {kSecondMoments, a.v}},
      durable_step_(settings.resumed_step),
      prune_due_(settings.resumed_step.has_value()) {
    if (a.master) arrays_.push_back({kMasterWeights, a.master});
    if (settings.model_dtype != a.weights.dtype) arrays_.push_back({kWorkingWeights, a.weights});
}

int64_t CheckpointWriter::file_bytes() const {
    int64_t per_parameter = size_of(settings_.model_dtype);
    for (size_t i = 1; i < arrays_.size(); i++) per_parameter += size_of(arrays_[i].values.dtype);
    return per_parameter * layout_.parameter_count();
}

void CheckpointWriter::warn_if_disk_is_small(int64_t step, int64_t last_step) const {
    const RunFolder* folder = settings_.folder;
    if (!folder) return;
    // Those already here will make room in their turn.
    const auto here = std::min(int64_t(folder->contents().complete.size()), settings_.retention.keep);
    const int64_t at_once = std::max<int64_t>(settings_.retention.most_at_once(step, last_step) - here, 1);
    const int64_t free = free_disk_bytes(folder->path());
    if (free / file_bytes() >= at_once) return;
    notice(
        "the disk of '%s' may fill up: it has %s free, and this run needs room for %ld checkpoints of %s; free some "
        "space, or keep fewer with -nk",
        folder->path().c_str(), format_bytes(free).c_str(), at_once, format_bytes(file_bytes()).c_str());
}

// `device` is null for a snapshot, which is written beside the training and so shows no progress.
void CheckpointWriter::write(const RunRecord& record, Device* device, const std::vector<NamedArray>& arrays) const {
    const RunFolder& folder = *settings_.folder;
    std::optional<Progress> shown;
    Progress* progress = device ? &shown.emplace("saving", file_bytes()) : nullptr;
    folder.begin(record.step);
    Download weights(device, layout_, arrays[0].values, settings_.model_dtype, kBlockElements);
    const ModelChecksums model = save_model(folder.model_path(record.step), weights, progress);
    save_state(folder.state_path(record.step, 0), record, model, device, layout_, {arrays.begin() + 1, arrays.end()},
               progress);
    folder.sync_logs();
    folder.commit(record.step);
}

// Empty if the host has no room for one. The buffer is kept, so only the first save pays for its pages.
std::vector<NamedArray> CheckpointWriter::take_snapshot() {
    int64_t bytes = 0;
    for (const NamedArray& array : arrays_) bytes += array.values.bytes();
    if (!snapshot_) {
        if (bytes > std::min(settings_.transfer.host_allowance(), available_host_memory())) return {};
        snapshot_.emplace(device_, bytes, "a checkpoint's copy");
        if (!Device::is_host()) snapshot_->touch();
        snapshot_->pin();
    }
    std::vector<NamedArray> copies = arrays_;
    std::byte* next = snapshot_->data();
    for (NamedArray& copy : copies) {
        device_.download(next, copy.values.data, copy.values.bytes());
        copy.values.data = std::exchange(next, next + copy.values.bytes());
    }
    return copies;
}

void CheckpointWriter::save_in_background(const RunRecord& record) {
    if (!settings_.folder) return;
    const double start = now();
    wait();
    if (durable_step_ == record.step) return;
    const std::vector<NamedArray> copies = take_snapshot();
    const bool prune_first = std::exchange(confirmed_, false) && prune_due_;
    const auto work = [this, record, copies, prune_first, start, copied = now()] {
        if (prune_first) prune();
        try {
            write(record, copies.empty() ? &device_ : nullptr, copies.empty() ? arrays_ : copies);
            durable_step_ = record.step;
            prune_due_ = true;
            notice("saved step %ld in %.2f s; training paused for %.2f s", record.step, now() - start,
                   (copies.empty() ? now() : copied) - start);
        } catch (const std::exception& error) {
            notice("step %ld was not saved; earlier checkpoints are kept, and training goes on: %s", record.step,
                   error.what());
            try {
                settings_.folder->remove(record.step);
            } catch (const Error&) {  // its marker lets a later pruning finish the job
            }
        }
    };
    if (copies.empty()) return work();
    worker_ = std::async(std::launch::async, work);
}

void CheckpointWriter::save_last(const RunRecord& record) {
    if (!settings_.folder) return;
    const double start = now();
    wait();
    if (durable_step_ == record.step) return;
    if (std::exchange(confirmed_, false) && prune_due_) prune();
    try {
        write(record, &device_, arrays_);
    } catch (const Error&) {
        // If only the state failed, the model file is what the run was for, and must never count as a leftover.
        settings_.folder->release(record.step);
        throw;
    }
    durable_step_ = record.step;
    prune_due_ = true;
    notice("saved step %ld in %.2f s, in '%s'", record.step, now() - start, settings_.folder->path().c_str());
}

// Removing tens of gigabytes takes seconds, so that too happens beside the training.
void CheckpointWriter::confirm() {
    confirmed_ = true;
    if (worker_.valid() && worker_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
    wait();
    if (std::exchange(prune_due_, false)) worker_ = std::async(std::launch::async, [this] { prune(); });
}

void CheckpointWriter::fail_diverged(int64_t first_bad_step, int64_t last_step) {
    wait();
    if (const RunFolder* folder = settings_.folder) {
        std::vector<int64_t> steps = folder->contents().complete;
        // The only checkpoint stays, unless it would pass for a finished run.
        const bool keep_oldest = !steps.empty() && steps[0] < last_step;
        steps.erase(steps.begin(), std::lower_bound(steps.begin() + int(keep_oldest), steps.end(), first_bad_step));
        if (!steps.empty())
            notice("the checkpoints of the diverged weights are now in '%s'",
                   folder->set_aside(steps, "diverged").c_str());
    }
    fail(
        "training diverged at step %ld: the loss or the gradient is NaN or infinite. No such update was applied, and "
        "no "
        "checkpoint was removed since; go on (-y 1) or start again with a lower -l or a longer -u",
        first_bad_step);
}

void CheckpointWriter::prune() const {
    try {
        settings_.folder->prune(settings_.retention);
    } catch (const std::exception& error) {
        notice("an old checkpoint stays: %s", error.what());
    }
}

void CheckpointWriter::wait() {
    if (worker_.valid()) worker_.get();
}

}  // namespace llmc
