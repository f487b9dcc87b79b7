// Progress of slow work, on stderr. Work that ends within half a second shows nothing.
#pragma once
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <string>
#include <thread>

namespace llmc {

// On a terminal, one bar that redraws and then clears itself; elsewhere, a plain line every few seconds.
class Progress {
public:
    // With a null `out` it shows nothing.
    Progress(std::string what, int64_t total_bytes, FILE* out = stderr);
    ~Progress();

    void advance(int64_t bytes);  // from any thread

    // Grows for as long as any slow work of this process goes forward.
    static int64_t done_by_all();

    // "loading 40% 5.45 GiB of 13.63 GiB, 1.82 GiB/s, 5 s left", with a bar if `columns` leaves room for one.
    static std::string line(const std::string& what, int64_t done, int64_t total, double seconds, int columns);

private:
    void show_until_finished();

    std::string what_;
    int64_t total_;
    FILE* out_;
    std::atomic<int64_t> done_{0};
    std::mutex mutex_;
    std::condition_variable wake_;
    bool finished_ = false;
    std::thread painter_;  // its own thread, so that a stalled disk still shows
};

// Where the time before the first step went.
class PhaseTimes {
public:
    PhaseTimes();
    void finish(const char* phase);
    void print() const;
    double start() const { return start_; }

private:
    double start_, last_;
    std::string phases_;
};

}  // namespace llmc
