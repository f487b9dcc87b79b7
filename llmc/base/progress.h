// Progress of slow work, on stderr. Work that ends within half a second shows nothing.
#pragma once
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <future>
#include <string>
#include <thread>

#include "llmc/base/host.h"

namespace llmc {

// On a terminal, one bar that redraws and then clears itself; elsewhere, a plain line every few seconds.
class Progress {
public:
    enum class Unit { Bytes, Tokens, Records };

    // With a null `out` it shows nothing.
    Progress(std::string what, int64_t total, FILE* out = stderr, Unit unit = Unit::Bytes);
    ~Progress();

    void advance(int64_t amount);  // from any thread

    // The work done by every Progress in this process so far. While it grows, other ranks keep waiting for this one.
    static int64_t done_by_all();

    // "loading 40% 5.45 GiB of 13.63 GiB, 1.82 GiB/s, 5 s left", with a bar if `columns` leaves room for one.
    static std::string line(const std::string& what, int64_t done, int64_t total, double seconds, int columns,
                            Unit unit = Unit::Bytes);

private:
    void show_until(std::future<void> finished);

    std::string what_;
    int64_t total_;
    FILE* out_;
    Unit unit_;
    std::atomic<int64_t> done_{0};
    std::promise<void> finished_;
    std::thread painter_;  // a thread of its own keeps drawing while the disk stalls
};

// How long each phase of start-up took.
class PhaseTimes {
public:
    void finish(const char* phase);
    void print() const;
    double start() const { return start_; }

private:
    double start_ = now(), last_ = start_;
    std::string phases_;
};

}  // namespace llmc
