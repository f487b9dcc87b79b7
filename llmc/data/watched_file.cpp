#include "llmc/data/watched_file.h"

#include <algorithm>

#include "llmc/base/checksum.h"
#include "llmc/base/error.h"
#include "llmc/base/numeric.h"

namespace llmc {
namespace {

constexpr int64_t kWatchedBlock = 1 << 14;

// Changes when the file is written to or replaced. The inode would not do: some FUSE mounts renumber them.
uint64_t stamp_of(const File& file) {
    const int64_t status[] = {file.size(), file.modified()};
    const std::string start = file.read_prefix(4096);
    return Checksum().add(status, sizeof status).add(start.data(), int64_t(start.size())).value();
}

std::string bytes_between(const File& file, int64_t begin, int64_t end) {
    std::string bytes(end - begin, '\0');
    file.read_at(begin, bytes.data(), end - begin);
    return bytes;
}

uint64_t block_checksum(int64_t block, std::string_view bytes) {
    return Checksum().add(&block, sizeof block).add(bytes.data(), int64_t(bytes.size())).value();
}

}  // namespace

WatchedFile::WatchedFile(const File& file)
    : size_(file.size()), stamp_(stamp_of(file)), was_read_(ceil_div(size_, kWatchedBlock)) {}

bool WatchedFile::has_same_content(const File& file) const {
    if (file.size() != size_) return false;
    uint64_t sum = 0;
    for (int64_t block = 0, at = 0; at < size_; block++, at += kWatchedBlock) {
        if (was_read_[block])
            sum += block_checksum(block, bytes_between(file, at, std::min(at + kWatchedBlock, size_)));
    }
    return sum == sum_;
}

std::string WatchedFile::read(const File& file, int64_t offset, int64_t bytes) {
    const int64_t first = offset / kWatchedBlock, end = ceil_div(offset + bytes, kWatchedBlock);
    const int64_t begin = first * kWatchedBlock;
    const std::string blocks = bytes_between(file, begin, std::min(end * kWatchedBlock, size_));
    const uint64_t stamp = stamp_of(file);
    if (stamp != stamp_ && !has_same_content(file)) {
        fail("'{}' was changed or replaced after this run checked it; restore it, or accept it by going on with -y 1",
             file.path());
    }
    stamp_ = stamp;
    for (int64_t block = first; block < end; block++) {
        if (was_read_[block]) continue;
        sum_ += block_checksum(block, std::string_view(blocks).substr(block * kWatchedBlock - begin, kWatchedBlock));
        was_read_[block] = true;
    }
    return blocks.substr(offset - begin, bytes);
}

void WatchedFile::watch_all(const File& file) {
    constexpr int64_t kChunk = 1 << 20;
    for (int64_t at = 0; at < size_; at += kChunk) read(file, at, std::min(kChunk, size_ - at));
}

}  // namespace llmc
