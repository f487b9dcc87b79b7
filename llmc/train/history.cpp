#include "llmc/train/history.h"

#include <algorithm>
#include <charconv>

#include "llmc/train/run_log.h"

namespace llmc {
namespace {

std::string list_steps(const std::vector<int64_t>& steps) {
    constexpr size_t kEachEnd = 10;
    std::string list;
    for (size_t i = 0; i < steps.size(); i++) {
        if (i < kEachEnd || i + kEachEnd >= steps.size()) {
            list += fmt::format(", {}", steps[i]);
        } else if (i == kEachEnd) {
            list += ", ...";
        }
    }
    return list.empty() ? "none" : list.substr(2);
}

}  // namespace

// metrics.jsonl has more digits, and only main.log has the steps of a run that llm.c began.
std::map<int64_t, double> validation_losses(const RunFolder& folder, int64_t step) {
    std::map<int64_t, double> losses;
    for (const std::string& path : {folder.log_path(), folder.metrics_path()}) {
        if (exists(path)) add_validation_losses(losses, File::open_to_read(path).read_prefix(INT64_MAX));
    }
    losses.erase(losses.upper_bound(step), losses.end());
    if (const auto standing = read_standing(folder.done_path(step))) {
        losses.erase(losses.begin(), losses.lower_bound(standing->since));
        if (standing->best) losses[standing->best->step] = standing->best->loss;  // the logs may have been deleted
    }
    return losses;
}

std::optional<ValidatedStep> lowest_of(const std::map<int64_t, double>& losses) {
    const auto lowest = std::min_element(losses.begin(), losses.end(),
                                         [](const auto& a, const auto& b) { return a.second < b.second; });
    return lowest == losses.end() ? std::nullopt : std::optional(ValidatedStep{lowest->first, lowest->second});
}

std::optional<ValidatedStep> best_step(const RunFolder& folder) {
    const std::vector<int64_t> steps = folder.contents().complete;
    if (steps.empty()) return std::nullopt;
    const std::optional<Standing> standing = read_standing(folder.done_path(steps.back()));
    return standing ? standing->best : lowest_of(validation_losses(folder, steps.back()));
}

std::optional<RunStep> find_step(const std::string& name, bool needs_state) {
    const size_t at = exists(name) ? std::string::npos : name.rfind('@');
    const RunFolder folder(name.substr(0, at));
    if (!is_folder(folder.path()) || (at == std::string::npos && !needs_state)) return std::nullopt;

    const RunFolder::Contents contents = folder.contents();
    const std::vector<int64_t>& steps = needs_state ? contents.complete : contents.models;
    if (at == std::string::npos) {
        if (steps.empty()) fail("'{}' holds no whole checkpoint; to start from a model alone, give it to -e", name);
        return RunStep{RunFolder(folder.path()), steps.back()};
    }
    const std::string word = name.substr(at + 1);
    if (word == "best") {
        const std::optional<ValidatedStep> best = best_step(folder);
        if (!best) fail("'{}': the run has no validation loss; name one of its steps: {}", name, list_steps(steps));
        if (std::binary_search(steps.begin(), steps.end(), best->step))
            return RunStep{RunFolder(folder.path()), best->step};
        fail(
            "'{}': the lowest validation loss, {:.4f}, was at step {}, which was not kept; train with --keep-best 1, "
            "or name one of the run's steps: {}",
            name, best->loss, best->step, list_steps(steps));
    }
    int64_t step = -1;
    const bool is_number =
        std::from_chars(word.data(), word.data() + word.size(), step).ptr == word.data() + word.size();
    if (is_number && std::binary_search(steps.begin(), steps.end(), step))
        return RunStep{RunFolder(folder.path()), step};
    fail("'{}': the run has no {} of step '{}'; write @best, or one of its steps: {}", name,
         needs_state ? "checkpoint" : "model", word, list_steps(steps));
}

Retention retention_of(const Options& o, const RunFolder* folder) {
    Retention retention{o.save_every, o.keep, o.keep_every, o.keep_best};
    const std::vector<int64_t> steps = folder && o.keep_best > 0 ? folder->contents().complete : std::vector<int64_t>();
    if (steps.empty()) return retention;
    retention.losses = validation_losses(*folder, steps.back());
    for (const int64_t saved : steps) {
        const std::optional<Standing> standing = read_standing(folder->done_path(saved));
        if (standing && standing->only_for_its_loss && retention.losses.count(saved) > 0)
            retention.only_for_their_loss.insert(saved);
    }
    return retention;
}

}  // namespace llmc
