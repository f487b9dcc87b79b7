#include "llmc/base/block_reader.h"

#include <cstring>

#include "llmc/base/numeric.h"

namespace llmc {
namespace {

constexpr int64_t kTrialBlocks = 24;
constexpr int64_t kSector = 4096;  // direct reads are whole multiples of this, in the file and in memory

}  // namespace

void BlockReader::Trial::record(int64_t count, double start) {
    bytes += count;
    nanoseconds += int64_t(1e9 * (now() - start));
}

BlockReader::Cursor::Cursor(BlockReader& reader, int64_t offset, int64_t bytes, HostMemory& buffer, int64_t most_bytes)
    : reader_(reader), offset_(offset) {
    if (!reader.direct_ || reader.direct_failed_) return;
    const bool cached = reader.file_.is_cached(offset + bytes / 2);
    if (cached && reader.turns_ <= kTrialBlocks) return;
    // Direct goes first: after a buffered trial, read-ahead would still be using the disk. For the same
    // reason, a block that is cached by then still counts as a turn.
    const int64_t turn = reader.turns_++;
    on_trial_ = turn < 2 * kTrialBlocks;
    if (on_trial_ ? turn >= kTrialBlocks : reader.buffered_trial_.rate() > reader.direct_trial_.rate()) return;
    if (!on_trial_) reader.file_.stop_read_ahead();  // or it would keep ahead of us, and every block would seem cached
    if (cached) return;

    if (!buffer) buffer = allocate_host(most_bytes + 2 * kSector, "reading a file");
    const int64_t lead = offset % kSector;
    const double start = now();
    if (reader.direct_->read_once(offset - lead, buffer.get(), round_up(lead + bytes, kSector)) < lead + bytes) {
        reader.direct_failed_ = true;  // the buffered read will succeed, or name the cause
        return;
    }
    fetched_ = buffer.get() + lead;
    if (on_trial_) reader.direct_trial_.record(0, start);
}

void BlockReader::Cursor::read(void* to, int64_t bytes) {
    const double start = now();
    if (fetched_) {
        memcpy(to, fetched_, bytes);
        fetched_ += bytes;
    } else {
        reader_.file_.read_at(offset_, to, bytes);
        offset_ += bytes;
    }
    if (on_trial_) (fetched_ ? reader_.direct_trial_ : reader_.buffered_trial_).record(bytes, start);
}

}  // namespace llmc
