#include "llmc/train/interrupts.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>

#include "llmc/base/error.h"
#include "llmc/base/host.h"

namespace llmc {
namespace {

constexpr int kSignalStatus = 128;

// `timeout` and job schedulers signal both the process and its group. Two that close together are one request.
constexpr double kEchoSeconds = 0.02;

// A handler can reach nothing but globals.
std::atomic<int> stop_signal{0};
std::atomic<double> first_stop_time{0};
std::atomic<bool> save_signal{false};

void on_stop(int number) {
    double first = 0;
    if (first_stop_time.compare_exchange_strong(first, now())) {
        stop_signal = number;
    } else if (now() - first > kEchoSeconds) {
        _exit(kSignalStatus + number);
    }
}

// Ctrl-C also ends the `tee` that we print into, and a lost terminal may hang up twice. Neither may cost the save.
void on_lost_output(int number) {
    int none = 0;
    stop_signal.compare_exchange_strong(none, number);
}

void on_save(int /*number*/) { save_signal = true; }

void install(int number, void (*handler)(int)) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    if (number == SIGHUP && action.sa_handler == SIG_IGN) return;  // under nohup
    action.sa_handler = handler;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
}

}  // namespace

Interrupts::Interrupts(ProcessGroup& group, double start, double save_minutes, double max_minutes)
    : group_(group), start_(start), save_minutes_(save_minutes), max_minutes_(max_minutes), last_save_(start) {
    install(SIGTERM, on_stop);
    install(SIGINT, on_stop);
    install(SIGHUP, on_lost_output);
    install(SIGPIPE, on_lost_output);
}

void Interrupts::hold_save_requests() { install(SIGUSR1, on_save); }

Interrupts::Requests Interrupts::own() const {
    return {stop_signal, max_minutes_ > 0 && now() - start_ >= 60 * max_minutes_,
            (save_signal && training_) || (save_minutes_ > 0 && now() - last_save_ >= 60 * save_minutes_)};
}

bool Interrupts::has_request() const {
    const Requests requests = own();
    return requests.stop_signal != 0 || requests.time_is_up || requests.save;
}

void Interrupts::agree() {
    const Requests mine = own();
    agreed_.stop_signal = int(-group_.min(-mine.stop_signal));
    const std::vector<double> votes = group_.sum({double(mine.time_is_up), double(mine.save)});
    agreed_.time_is_up = votes[0] > 0;
    agreed_.save = votes[1] > 0;
}

void Interrupts::check_signals() const {
    if (const int number = current().stop_signal) {
        throw Stopped(fmt::format("signal {} ({})", number, strsignal(number)), kSignalStatus + number);
    }
}

void Interrupts::check_signals_and_clock() const {
    check_signals();
    if (current().time_is_up) {
        throw Stopped(fmt::format("--max-minutes {:g} has passed", max_minutes_), 0);
    }
}

bool Interrupts::save_wanted() const { return current().save; }

void Interrupts::saved() {
    if (training_) save_signal = false;
    agreed_.save = false;
    last_save_ = now();
}

}  // namespace llmc
