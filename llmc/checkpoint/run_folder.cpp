#include "llmc/checkpoint/run_folder.h"

#include <algorithm>
#include <cstdio>

#include "llmc/base/error.h"
#include "llmc/ranks/process_group.h"

namespace llmc {
namespace {

constexpr std::string_view kTemporary = AtomicFile::kSuffix;

std::string model_name(int64_t step) { return fmt::format("model_{:08}.bin", step); }
std::string state_name(int64_t step, int64_t rank) { return fmt::format("state_{:08}_{:05}.bin", step, rank); }
std::string done_name(int64_t step) { return fmt::format("DONE_{:08}", step); }

}  // namespace

// Only the exact names count: model_00000012.bin.backup is the user's.
std::optional<int64_t> step_in_name(const std::string& name) {
    const std::string final_name = name.substr(0, name.size() - (ends_with(name, kTemporary) ? kTemporary.size() : 0));
    const size_t underscore = final_name.find('_');
    if (underscore == std::string::npos) return std::nullopt;
    char* rest = nullptr;
    const int64_t step = strtol(&final_name[underscore + 1], &rest, 10),
                  rank = *rest == '_' ? strtol(rest + 1, nullptr, 10) : 0;
    const bool ours =
        final_name == model_name(step) || final_name == state_name(step, rank) || final_name == done_name(step);
    return ours && step >= 0 ? std::optional(step) : std::nullopt;
}

std::vector<int64_t> Retention::best_of(const std::vector<int64_t>& steps) const {
    std::set<std::pair<double, int64_t>> ranked;
    for (const int64_t step : steps) {
        if (losses.count(step) > 0) ranked.emplace(losses.at(step), step);
    }
    std::vector<int64_t> chosen;
    for (auto entry = ranked.begin(); entry != ranked.end() && int64_t(chosen.size()) < best; ++entry)
        chosen.push_back(entry->second);
    return chosen;
}

std::vector<int64_t> Retention::expired(const std::vector<int64_t>& ascending_steps) const {
    const std::vector<int64_t> lowest = best_of(ascending_steps);
    const std::set<int64_t> spared(lowest.begin(), lowest.end());
    std::vector<int64_t> steps;
    int64_t newer = 0, newer_on_grid = 0;
    for (auto step = ascending_steps.rbegin(); step != ascending_steps.rend(); ++step) {
        const auto falls_on = [&](int64_t every) { return every > 0 && *step > 0 && *step % every == 0; };
        if (only_for_their_loss.count(*step) > 0) {
            if (spared.count(*step) == 0 && *step != ascending_steps.back() && !falls_on(milestones))
                steps.push_back(*step);
            continue;
        }
        if ((falls_on(interval) ? newer_on_grid : newer) >= keep && !keeps_forever(*step) && spared.count(*step) == 0)
            steps.push_back(*step);
        newer++;
        newer_on_grid += int64_t(falls_on(interval));
    }
    return steps;
}

int64_t Retention::most_at_once(int64_t step, int64_t last_step) const {
    const auto before_last = [&](int64_t every) {
        return every > 0 && last_step > step ? (last_step - 1) / every - step / every : 0;
    };
    const int64_t saves = before_last(interval);
    return (keep > 0 ? std::min(saves, keep + before_last(milestones)) : saves) + best + 1;
}

void RunFolder::lock() {
    if (lock_ && lock_->is_at_its_path()) return;
    make_folders(path_);
    File lock = File::open_to_append(path_ + "/.lock");
    if (!lock.try_lock()) fail("another run is using -o '{}'; wait for it to end, or choose another folder", path_);
    lock_ = std::move(lock);
}

bool RunFolder::lock_again() {
    if (lock_ && lock_->is_at_its_path()) return false;
    if (!exists(path_)) notice("the folder '{}' was removed or renamed, and is made again", path_);
    lock();
    return true;
}

void RunFolder::require_usable(int64_t rank) const {
    const std::string path = fmt::format("{}/.probe_{}", path_, rank), temporary = path + AtomicFile::kSuffix;
    try {
        const File file = File::create(temporary);
        file.write_at(1, "b", 1);  // a state file's header is written last
        file.write_at(0, "a", 1);
        file.sync();
        move_file(temporary, path);
        File::open_to_append(path).append("c");
        if (File::open_to_read(path).read_prefix(4) != "abc") fail("'{}' does not hold what was written to it", path);
        remove_file(path);
    } catch (const Error& error) {
        for (const std::string& leftover : {path, temporary}) std::remove(leftover.c_str());
        fail(
            "-o '{}' cannot hold checkpoints: {}. It must allow writing at any offset, appending, renaming and "
            "removing, "
            "which mounts of object stores may not",
            path_, error.what());
    }
}

std::string RunFolder::model_path(int64_t step) const { return path_ + "/" + model_name(step); }
std::string RunFolder::state_path(int64_t step, int64_t rank) const { return path_ + "/" + state_name(step, rank); }
std::string RunFolder::done_path(int64_t step) const { return path_ + "/" + done_name(step); }

RunFolder::Contents RunFolder::contents() const {
    struct Seen {
        bool done, temporary_done, model, finished_file;
    };
    std::map<int64_t, Seen> steps;
    for (const std::string& name : exists(path_) ? list_folder(path_) : std::vector<std::string>()) {
        const auto step = step_in_name(name);
        if (!step) continue;
        Seen& seen = steps[*step];
        const bool temporary = ends_with(name, kTemporary);
        if (starts_with(name, "DONE")) (temporary ? seen.temporary_done : seen.done) = true;
        seen.model |= name == model_name(*step);
        seen.finished_file |= !temporary;
    }
    Contents found;
    for (const auto& [step, seen] : steps) {
        if (seen.model) found.models.push_back(step);
        if (seen.done) {
            found.complete.push_back(step);
        } else if (seen.temporary_done) {
            found.interrupted.push_back(step);
        } else if (seen.finished_file) {
            found.unmarked.push_back(step);
        }
    }
    return found;
}

// Listing the folder at every save would make a run's time quadratic in its checkpoints.
void RunFolder::list_once() {
    if (listed_) return;
    for (const std::string& name : list_folder(path_)) {
        const auto step = step_in_name(name);
        if (!step) continue;
        const int64_t rank = starts_with(name, "state") ? std::stol(name.substr(name.rfind('_') + 1)) : 0;
        prunable_[*step] = std::max(prunable_[*step], std::min(rank, kMostRanks) + 1);
    }
    listed_ = true;
}

void RunFolder::begin(int64_t step, int64_t ranks) {
    list_once();
    prunable_[step] = std::max(prunable_[step], ranks);
    File::create(done_path(step).append(kTemporary)).sync();
    sync_folder(path_);
}

// A resumed run expects the logs to reach the step of its checkpoint.
void RunFolder::sync_logs() const {
    for (const std::string& path : {log_path(), metrics_path()}) {
        if (exists(path)) File::open_to_read(path).sync();
    }
}

void RunFolder::commit(int64_t step, const std::string& marker_text) const {
    const std::string path = done_path(step).append(kTemporary);
    if (!exists(path)) fail("'{}' was removed during the save; leave the run's folder as it is", path);
    const File marker = File::open_to_append(path);
    marker.append(marker_text);
    marker.sync();
    move_file(path, done_path(step));
    sync_folder(path_);
}

// The marker goes last, so that an interrupted removal can be recognised and finished.
void RunFolder::remove(int64_t step) {
    const std::string marker = done_path(step).append(kTemporary);
    if (exists(done_path(step))) move_file(done_path(step), marker);
    for (int64_t rank = prunable_[step] - 1; rank >= -1; rank--) {
        const std::string path = rank >= 0 ? state_path(step, rank) : model_path(step);
        remove_file(path + AtomicFile::kSuffix);
        remove_file(path);
    }
    remove_file(marker);
    prunable_.erase(step);
}

void RunFolder::release(int64_t step) const noexcept { std::remove(done_path(step).append(kTemporary).c_str()); }

void RunFolder::prune(const Retention& retention) {
    if (lock_ && !lock_->is_at_its_path()) return;  // the path may now lead to another run's folder
    list_once();
    // The markers are checked every time, because the user may have deleted or moved a checkpoint.
    std::vector<int64_t> complete, interrupted;
    for (auto entry = prunable_.begin(); entry != prunable_.end();) {
        const int64_t step = entry->first;
        const bool done = exists(done_path(step)), begun = !done && exists(done_path(step).append(kTemporary));
        if (done || begun) (done ? complete : interrupted).push_back(step);
        entry = done || begun ? std::next(entry) : prunable_.erase(entry);
    }
    for (const int64_t step : retention.expired(complete)) remove(step);
    for (const int64_t step : interrupted) {
        if (!complete.empty() && step < complete.back()) remove(step);
    }
    // A checkpoint that stays for good matters only to the fate of older ones, unless it may be among the best.
    while (retention.best == 0 && !prunable_.empty() && retention.keeps_forever(prunable_.begin()->first) &&
           exists(done_path(prunable_.begin()->first)))
        prunable_.erase(prunable_.begin());
}

void RunFolder::remove_temporary_files() const {
    for (const std::string& name : list_folder(path_)) {
        if (step_in_name(name) && ends_with(name, kTemporary) && !starts_with(name, "DONE"))
            remove_file(path_ + "/" + name);
    }
}

std::string RunFolder::set_aside(const std::vector<int64_t>& steps, const char* prefix,
                                 const std::vector<std::string>& others) const {
    std::string aside;
    for (int number = 1; aside.empty() || exists(aside); number++)
        aside = path_ + fmt::format("/{}_{}/", prefix, number);
    make_folders(aside);
    const std::set<int64_t> moved(steps.begin(), steps.end());
    for (const std::string& name : list_folder(path_)) {
        const auto step = step_in_name(name);
        const bool moves = step ? moved.count(*step) : std::count(others.begin(), others.end(), name);
        if (moves) move_file(path_ + "/" + name, aside + name);
    }
    sync_folder(aside);
    return aside;
}

}  // namespace llmc
