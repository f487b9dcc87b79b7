// The host's threads (OpenMP).
#pragma once
#include <atomic>
#include <csignal>
#include <cstdint>
#include <exception>
#include <functional>

namespace llmc {

// Unless OMP_NUM_THREADS is set, takes this process's share of its processors and of the container's CPU quota.
void share_threads(int64_t sharing_processors = 1, int64_t sharing_quota = 1);

int thread_count();
int thread_index();

// While this lives, OpenMP loops that the calling thread starts, as a library's may be, run on that thread alone.
class OneThread {
public:
    OneThread();
    ~OneThread();  // NOLINT(performance-trivially-destructible): it is so only without OpenMP

private:
    int before_ = thread_count();
};

// While this lives, signals wait or go to another thread. Those that report a fault still arrive.
class HeldSignals {
public:
    HeldSignals();
    ~HeldSignals();

private:
    sigset_t before_{};
};

// An exception may not leave an OpenMP loop. This keeps the first one, skips the iterations after it, and throws it
// once the loop has ended.
class LoopErrors {
public:
    template <class Iteration>
    void guard(Iteration iteration) {
        try {
            if (!failed_) iteration();
        } catch (...) {
            if (!failed_.exchange(true)) error_ = std::current_exception();
        }
    }
    void rethrow() const {
        if (error_) std::rethrow_exception(error_);
    }

private:
    std::atomic<bool> failed_{false};
    std::exception_ptr error_;
};

// Runs task(0) ... task(count - 1), each on the next free thread. The first exception
// cancels the tasks that have not begun and is rethrown here.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task, int threads = thread_count());

// The same for consecutive ranges of [0, count), of `grain` items each.
void parallel_ranges(int64_t count, int64_t grain, const std::function<void(int64_t begin, int64_t end)>& task);

}  // namespace llmc
