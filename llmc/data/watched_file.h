// Reads a file that must keep its content for a whole run. Its time stamp may change, as by `touch` or a restore.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

#include "llmc/base/file.h"

namespace llmc {

// Hashing a terabyte at start would take too long, so each block is hashed when it is first read. Once the file looks
// different, those blocks are hashed again. A change to any other block does no harm, since nothing has depended on it.
class WatchedFile {
public:
    WatchedFile() = default;
    explicit WatchedFile(const File& file);

    // Fails if the file's size has changed, or any block that was read before.
    std::string read(const File& file, int64_t offset, int64_t bytes);

    // Counts every block as read.
    void watch_all(const File& file);

private:
    bool has_same_content(const File& file) const;

    int64_t size_ = 0;
    uint64_t stamp_ = 0;
    std::vector<bool> was_read_;  // of each block
    uint64_t sum_ = 0;            // of those blocks' checksums, so that a block costs one bit
};

}  // namespace llmc
