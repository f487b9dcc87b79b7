#include "llmc/base/parallel.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <thread>

#include "llmc/base/host.h"
#include "llmc/base/numeric.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace llmc {

HeldSignals::HeldSignals() {
    sigset_t held;
    sigfillset(&held);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&held, fault);
    pthread_sigmask(SIG_BLOCK, &held, &before_);
}
HeldSignals::~HeldSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

#ifdef _OPENMP
void share_threads(int64_t sharing_processors, int64_t sharing_quota) {
    const int64_t share = std::min(omp_get_num_procs() / sharing_processors, cpu_quota() / sharing_quota);
    if (!getenv("OMP_NUM_THREADS")) omp_set_num_threads(int(std::max<int64_t>(share, 1)));
}
int thread_count() { return omp_get_max_threads(); }
int thread_index() { return omp_get_thread_num(); }
OneThread::OneThread() { omp_set_num_threads(1); }
OneThread::~OneThread() { omp_set_num_threads(before_); }

namespace {

// Wakes threads that wait for a condition on atomic values. They spin briefly first, since most waits are short.
class Signal {
public:
    template <class Condition>
    void wait(Condition is_met) {
        constexpr double kSpinSeconds = 100e-6;
        for (const double start = now(); now() - start < kSpinSeconds;) {
            if (is_met()) return;
        }
        std::unique_lock lock(mutex_);
        changed_.wait(lock, is_met);
    }
    void notify() {
        std::unique_lock{mutex_}.unlock();  // a waiter is now either asleep, or has yet to test its condition
        changed_.notify_all();
    }

private:
    std::mutex mutex_;
    std::condition_variable changed_;
};

// OpenMP threads that help one thread with its loops, from inside a single long parallel region.
// A region for each loop would end in a barrier, where all threads spin until the last has had its turn on a core:
// on a busy machine that takes milliseconds. Here a loop waits for its tasks only, whoever runs them.
class Team {
public:
    explicit Team(int size) : size(size), region_([this] { help(); }) {}
    ~Team() {
        closing_ = true;
        work_.notify();
        closed_.notify();
        region_.join();
    }

    void run(int64_t count, const std::function<void(int64_t)>& task) {
        task_ = &task;
        unfinished_ = count_ = count;
        unclaimed_ = count;
        work_.notify();
        take_tasks();
        done_.wait([&] { return unfinished_ == 0; });
    }

    const int size;

private:
    void help() {
        // Changing a thread's mask takes a lock that all threads share. The helpers inherit this one, so a task that
        // holds signals changes nothing.
        const HeldSignals held;
        omp_set_num_threads(size);
#pragma omp parallel
        {
            // The thread that calls run() stands in for thread 0, which only sleeps.
            if (thread_index() == 0) closed_.wait([&] { return closing_.load(); });
            while (!closing_) {
                work_.wait([&] { return unclaimed_ > 0 || closing_; });
                take_tasks();
            }
        }
        // This joins the helpers. Left to end by themselves, they could still be freeing their thread-local kernels
        // while exit() destroys the library that made them.
        omp_pause_resource_all(omp_pause_soft);
    }

    // While a claimed task is unfinished, its loop cannot end, so task_ and count_ are safe to read.
    void take_tasks() {
        for (int64_t left = unclaimed_; left > 0;) {
            if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
            (*task_)(count_ - left);
            if (--unfinished_ == 0) done_.notify();
            left = unclaimed_;
        }
    }

    const std::function<void(int64_t)>* task_ = nullptr;
    int64_t count_ = 0;
    std::atomic<int64_t> unclaimed_{0}, unfinished_{0};
    std::atomic<bool> closing_{false};
    Signal work_, done_, closed_;
    std::thread region_;
};

// False, with nothing done, inside another loop.
bool run_on_team(int64_t count, const std::function<void(int64_t)>& task, int threads) {
    thread_local std::optional<Team> team;
    thread_local bool running = false;
    if (running || omp_in_parallel()) return false;
    if (!team || team->size != threads) team.emplace(threads);
    running = true;
    team->run(count, task);
    running = false;
    return true;
}

}  // namespace
#else
void share_threads(int64_t /*sharing_processors*/, int64_t /*sharing_quota*/) {}
int thread_count() { return 1; }
int thread_index() { return 0; }
OneThread::OneThread() = default;
OneThread::~OneThread() = default;
static bool run_on_team(int64_t /*count*/, const std::function<void(int64_t)>& /*task*/, int /*threads*/) {
    return false;
}
#endif

void parallel_for(int64_t count, const std::function<void(int64_t)>& task, int threads) {
    LoopErrors errors;
    const auto guarded = [&](int64_t i) { errors.guard([&] { task(i); }); };
    if (count > 1 && threads > 1 && run_on_team(count, guarded, threads)) return errors.rethrow();
    for (int64_t i = 0; i < count; i++) task(i);
}

void parallel_ranges(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& task) {
    parallel_for(ceil_div(count, grain), [&](int64_t i) { task(i * grain, std::min(count, (i + 1) * grain)); });
}

}  // namespace llmc
