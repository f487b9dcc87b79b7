#include "llmc/train/run_folder.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "llmc/base/error.h"

namespace llmc {
namespace {

// The step in a name such as model_00000012.bin.
std::optional<int64_t> step_in(const std::string& name, std::string_view prefix) {
    if (!starts_with(name, prefix)) return std::nullopt;
    int64_t step = 0;
    const char* digits = name.data() + prefix.size();
    return std::from_chars(digits, name.data() + name.size(), step).ptr - digits >= 8 ? std::optional(step)
                                                                                      : std::nullopt;
}

File lock_folder(const std::string& path) {
    make_folders(path);
    File lock = File::open_to_append(path + "/.lock");
    if (!lock.try_lock())
        fail("another run is using -o '%s'; wait for it to end, or choose another folder", path.c_str());
    return lock;
}

}  // namespace

std::vector<int64_t> Retention::expired(const std::vector<int64_t>& ascending_steps) const {
    std::vector<int64_t> steps;
    int64_t newer = 0, newer_on_grid = 0;
    for (auto step = ascending_steps.rbegin(); keep > 0 && step != ascending_steps.rend(); ++step) {
        const bool on_grid = interval > 0 && *step % interval == 0;
        const bool milestone = milestones > 0 && *step % milestones == 0;
        if ((on_grid ? newer_on_grid : newer) >= keep && !milestone) steps.push_back(*step);
        newer++;
        newer_on_grid += int64_t(on_grid);
    }
    return steps;
}

RunFolder::RunFolder(const std::string& path) : path_(path), lock_(lock_folder(path)) {}

void RunFolder::set_aside_earlier_run() const {
    std::vector<std::string> names;
    for (const std::string& name : list_folder(path_)) {
        if (step_in(name, "model_") || step_in(name, "state_") || step_in(name, "DONE_")) names.push_back(name);
    }
    if (names.empty()) return;
    if (exists(path_ + "/main.log")) names.emplace_back("main.log");
    std::string aside;
    for (int number = 1; aside.empty() || exists(aside); number++) aside = path_ + strprintf("/previous_%d/", number);
    make_folders(aside);
    for (const std::string& name : names) move_file(path_ + "/" + name, aside + name);
    notice("'%s' held an earlier run, which is now in '%s'", path_.c_str(), aside.c_str());
}

std::string RunFolder::model_path(int64_t step) const { return path_ + strprintf("/model_%08ld.bin", step); }

void RunFolder::prune(const Retention& retention) const {
    std::vector<int64_t> steps;
    for (const std::string& name : list_folder(path_)) {
        const auto step = step_in(name, "model_");
        if (step && path_ + "/" + name == model_path(*step)) steps.push_back(*step);
    }
    std::sort(steps.begin(), steps.end());
    for (const int64_t step : retention.expired(steps)) remove_file(model_path(step));
}

}  // namespace llmc
