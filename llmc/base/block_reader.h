// Reads large blocks of one file from many threads, by the fastest route.
//
// What the page cache holds comes from there. For the rest, neither route always wins: direct I/O spares
// a local disk the cache's work, and loses the read-ahead that a network file system needs. So the first
// uncached blocks try each, and the faster one reads the remainder.
#pragma once
#include <atomic>
#include <memory>
#include <optional>

#include "llmc/base/file.h"
#include "llmc/base/host.h"

namespace llmc {

class BlockReader {
public:
    explicit BlockReader(File file) : file_(std::move(file)), direct_(file_.reopen_direct()) {}

    const File& file() const { return file_; }

    // One thread's pass over one block, from its start.
    class Cursor {
    public:
        // `buffer` is that thread's own, for direct reads; it is allocated here, for blocks of up to `most_bytes`.
        Cursor(BlockReader& reader, int64_t offset, int64_t bytes, HostMemory& buffer, int64_t most_bytes);
        void read(void* to, int64_t bytes);

    private:
        BlockReader& reader_;
        int64_t offset_;
        const std::byte* fetched_ = nullptr;
        bool on_trial_ = false;
    };

private:
    struct Trial {
        std::atomic<int64_t> bytes{0}, nanoseconds{0};

        void record(int64_t count, double start);
        double rate() const { return double(bytes) / double(nanoseconds + 1); }
    };

    File file_;
    std::optional<File> direct_;
    std::atomic<bool> direct_failed_{false};
    std::atomic<int64_t> turns_{0};
    Trial buffered_trial_, direct_trial_;
};

}  // namespace llmc
