// Where a run's choice of kernels comes from: its checkpoint, the cache on disk, or timing.
#include <cstdlib>
#include <sstream>

#include "llmc/train/session.h"

namespace llmc {
namespace {

std::string as_text(const KernelChoices& choices) {
    std::string text;
    for (const auto& [key, index] : choices) text += fmt::format("{} {}\n", index, key);
    return text;
}

KernelChoices parse_choices(const std::string& text) {
    KernelChoices choices;
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
        if (line.size() > 2 && line[0] >= '0' && line[0] <= '9' && line[1] == ' ')
            choices[line.substr(2)] = line[0] - '0';
    }
    return choices;
}

// Everything that decides which kernels are fastest.
std::string tuning_conditions(const RunConfig& run, const std::string& machine) {
    return fmt::format("{}; version {} in {}; {}, padded to {}; -b {} -t {} -ge {}{}{}", machine, kVersion,
                       name_of(run.precision), run.layout.shape().descriptor(), run.layout.shape().padded_vocabulary,
                       run.shape.B, run.shape.T, run.options.gelu_fusion,
                       run.shape.state.is_lean() ? " --state lean" : "", run.options.fp8 ? " --fp8" : "");
}

// Empty if this user has no place for a cache.
std::string cache_path(const std::string& made_for) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    const std::string folder = cache && *cache ? cache : home && *home ? home + std::string("/.cache") : "";
    return folder.empty() ? "" : folder + "/train_gpt2/tuning_" + digest(made_for) + ".txt";
}

// A cache file holds a checksum of its other lines, the conditions, and the choices.
std::string cache_text(const Tuning& tuning) {
    const std::string rest = "\nfor " + printable(tuning.made_for) + "\n" + tuning.choices;
    return "checksum " + digest(rest) + rest;
}

bool read_cache(const std::string& path, Tuning& tuning) try {
    if (!exists(path)) return false;
    const std::string text = File::open_to_read(path).read_prefix(kMiB);
    tuning.choices = as_text(parse_choices(text));
    if (text == cache_text(tuning)) return true;
    notice("the tuning cache '{}' is damaged, so the kernels are timed again", path);
    return false;
} catch (const Error& error) {
    notice("the kernels are timed again: {}", error.what());
    return false;
}

void write_cache(const std::string& path, const Tuning& tuning) try {
    if (path.empty()) fail("neither XDG_CACHE_HOME nor HOME is set");
    make_folders(folder_of(path));
    AtomicFile file(path);
    file.file().append(cache_text(tuning));
    file.commit();
} catch (const Error& error) {
    notice("the tuning is not cached, so another run may choose other kernels: {}", error.what());
}

}  // namespace

Tuning choose_kernels(const RunConfig& run, Replica& replica, const std::string& machine, const Tuning& recorded) {
    if (!Ops::tunes() || run.options.tune == Tune::Off) return {};
    Tuning tuning{tuning_conditions(run, machine), recorded.choices};
    const std::string path = cache_path(tuning.made_for);
    if (run.group.is_root() && recorded.made_for != tuning.made_for && !read_cache(path, tuning)) {
        const double start = now();
        const KernelChoices fastest = replica.tune();
        notice("timed the kernels of {} ops in {:.2f} s", fastest.size(), now() - start);
        tuning.choices = as_text(fastest);
        write_cache(path, tuning);
    }
    tuning.choices = run.group.broadcast(tuning.choices);
    replica.ops().use(parse_choices(tuning.choices));
    return tuning;
}

}  // namespace llmc
