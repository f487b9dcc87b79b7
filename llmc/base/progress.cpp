#include "llmc/base/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "llmc/base/error.h"

namespace llmc {
namespace {

std::atomic<int64_t> all_done{0};

constexpr std::chrono::milliseconds kQuietStart{500}, kRedrawEvery{100}, kPlainLineEvery{3000};
constexpr int kShortestBar = 8, kLongestBar = 30;

int terminal_columns(FILE* out) {
    winsize size{};
    return ioctl(fileno(out), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(std::string what, int64_t total, FILE* out, Unit unit)
    : what_(std::move(what)), total_(total), out_(out), unit_(unit) {
    if (out_ && !is_quiet()) painter_ = std::thread(&Progress::show_until, this, finished_.get_future());
}

Progress::~Progress() {
    finished_.set_value();
    if (painter_.joinable()) painter_.join();
}

void Progress::advance(int64_t amount) {
    done_ += amount;
    all_done += amount;
}

int64_t Progress::done_by_all() { return all_done; }

std::string Progress::line(const std::string& what, int64_t done, int64_t total, double seconds, int columns,
                           Unit unit) {
    const auto show = [&](int64_t amount) {
        return unit == Unit::Bytes ? format_bytes(amount)
                                   : fmt::format("{} {}", amount, unit == Unit::Tokens ? "tokens" : "records");
    };
    const double fraction = std::min(double(done) / double(std::max<int64_t>(total, 1)), 1.0);
    std::string figures = fmt::format("{}% {} of {}", int(100 * fraction), show(done), show(total));
    if (done > 0 && unit != Unit::Records) figures += fmt::format(", {}/s", show(int64_t(double(done) / seconds)));
    if (done > 0) figures += fmt::format(", {:.0f} s left", std::ceil(seconds * (1 - fraction) / fraction));
    const int width = std::min(columns - int(what.size() + figures.size()) - 5, kLongestBar);
    if (width < kShortestBar) return what + " " + figures;
    const int filled = int(fraction * width);
    return what + " [" + std::string(filled, '#') + std::string(width - filled, '.') + "] " + figures;
}

void Progress::show_until(std::future<void> finished) {
    const bool terminal = isatty(fileno(out_)) != 0;
    const double start = now();
    bool drawn = false;
    for (auto pause = kQuietStart; finished.wait_for(pause) == std::future_status::timeout;) {
        const int columns = terminal ? terminal_columns(out_) : 0;
        const std::string text = line(what_, done_, total_, now() - start, columns, unit_);
        // On a terminal the cursor returns to the start, so that a notice or the shell's prompt replaces the bar.
        fputs((terminal ? text.substr(0, columns - 1) + "\033[K\r" : text + "\n").c_str(), out_);
        fflush(out_);
        drawn = true;
        pause = terminal ? kRedrawEvery : kPlainLineEvery;
    }
    if (terminal && drawn) fputs("\033[K", out_);
    fflush(out_);
}

void PhaseTimes::finish(const char* phase) {
    const double time = now();
    phases_ += fmt::format("{}{} {:.2f} s", phases_.empty() ? "" : ", ", phase, time - last_);
    last_ = time;
}

void PhaseTimes::print() const {
    if (!is_quiet()) fprintf(stderr, "start-up took %.2f s: %s\n", last_ - start_, phases_.c_str());
}

}  // namespace llmc
