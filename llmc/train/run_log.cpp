#include "llmc/train/run_log.h"

#include <charconv>
#include <optional>
#include <vector>

namespace llmc {
namespace {

// Lines are written in this order.
enum class Kind { Validation, HellaSwag, Training };
using Position = std::pair<int64_t, Kind>;

std::optional<Position> position_of(std::string_view line) {
    if (!starts_with(line, "s:")) return std::nullopt;
    int64_t step = 0;
    line.remove_prefix(std::from_chars(line.data() + 2, line.data() + line.size(), step).ptr - line.data());
    if (starts_with(line, " tel:")) return Position{step, Kind::Validation};
    if (starts_with(line, " eval:")) return Position{step, Kind::HellaSwag};
    return starts_with(line, " trl:") ? std::optional(Position{step, Kind::Training}) : std::nullopt;
}

}  // namespace

std::string log_up_to(const std::string& log, int64_t step, bool evaluated) {
    const Position end{step, evaluated ? Kind::Training : Kind::Validation};
    std::string kept;
    std::vector<std::pair<Position, size_t>> starts;  // of the kept lines
    for (size_t at = 0, newline = 0; (newline = log.find('\n', at)) != std::string::npos; at = newline + 1) {
        const std::string_view line(&log[at], newline + 1 - at);
        if (const auto position = position_of(line)) {
            if (*position >= end) continue;
            for (; !starts.empty() && starts.back().first >= *position; starts.pop_back())
                kept.resize(starts.back().second);
            starts.emplace_back(*position, kept.size());
        }
        if (line.find('\0') == std::string::npos) kept += line;  // a power cut can leave zeros
    }
    return kept;
}

File reopen_log(const std::string& path, int64_t step, bool evaluated) {
    File log = File::open_to_append(path);
    const std::string before = log.read_prefix(log.size()), after = log_up_to(before, step, evaluated);
    if (starts_with(before, after)) {
        log.truncate(int64_t(after.size()));  // needs no space on a full disk, and `tail -f` keeps its file
        return log;
    }
    AtomicFile rewritten(path);
    rewritten.file().append(after);
    rewritten.commit();
    return File::open_to_append(path);
}

}  // namespace llmc
