#include "llmc/params/stored.h"

#include <algorithm>
#include <utility>

#include "llmc/base/convert.h"
#include "llmc/base/parallel.h"

namespace llmc {
namespace {

// More add no speed, and each has buffers of its own.
constexpr int kMostReaders = 32;

std::vector<Range> blocks_of(const Range& indices) {
    std::vector<Range> blocks;
    for (int64_t at = indices.begin; at < indices.end; at += kBlockElements)
        blocks.push_back(indices.intersect({at, at + kBlockElements}));
    return blocks;
}

// Values of another type pass through a buffer that stays in the processor's cache.
void read_as(const Array& to, StoredBlocks::Reader& file, DType stored) {
    if (stored == to.dtype) return file.read(to);
    constexpr int64_t kPart = 1 << 15;
    float buffer[kPart];
    for (int64_t at = 0; at < to.count; at += kPart) {
        const Array values{reinterpret_cast<std::byte*>(buffer), stored, std::min(kPart, to.count - at)};
        file.read(values);
        convert(to.part(at, values.count), values);
    }
}

}  // namespace

std::vector<Shard> shards_to_read(const Sharding& sharding, const StoredArray& array) {
    const ParameterLayout& layout = sharding.layout();
    if (array[0].indices.size() < layout.parameter_count()) return sharding.shards();
    std::vector<Shard> shards;
    for (const Range& block : blocks_of(array[0].indices)) {
        const double middle = double(block.begin + block.end) / 2 / double(layout.parameter_count());
        for (const Range& piece : layout.pieces_at_indices(block))
            add_shard(shards, layout, piece, int64_t(middle * double(sharding.world().size)));
    }
    return shards;
}

StoredBlocks::StoredBlocks(const ParameterLayout& layout, const StoredArray& array, const RangeSet& wanted)
    : layout_(layout) {
    bool cached = true;
    for (const FileSection& section : array) {
        cached = cached && section.file->is_cached(section.first_byte + section.bytes() / 2);
        for (const Range& indices : blocks_of(section.indices)) {
            Block block{&section, indices, {}};
            for (const Range& piece : layout.pieces_at_indices(indices)) {
                for (const Range& part : wanted.intersect(piece)) block.pieces.push_back(part);
            }
            if (!block.pieces.empty()) blocks_.push_back(std::move(block));
        }
    }
    // A disk is only fast with many reads in flight, however few the cores.
    buffers_.resize(std::min(cached ? thread_count() : Upload::most_threads(), kMostReaders));
}

// A block that the page cache holds is copied from there. Any other is read with direct I/O, which is faster than
// filling the cache first. If that fails, read() makes an ordinary read, which succeeds or names the cause.
StoredBlocks::Reader::Reader(StoredBlocks& blocks, size_t i)
    : layout_(blocks.layout_), block_(blocks[i]), section_(*block_.section), next_index_(block_.indices.begin) {
    constexpr int64_t kSector = 4096;  // direct reads are aligned to this, in the file and in memory
    const int64_t first = section_.byte_of(next_index_), end = section_.byte_of(block_.indices.end),
                  start = first / kSector * kSector;
    const std::optional<File> direct =
        section_.file->is_cached((first + end) / 2) ? std::nullopt : section_.file->reopen_direct();
    if (!direct) return;
    HostMemory& buffer = blocks.buffers_[thread_index()];
    if (!buffer) buffer = allocate_host(kBlockElements * size_of(DType::FP32) + 2 * kSector, "reading a file");
    if (direct->read_once(start, buffer.get(), round_up(end - start, kSector)) >= end - start)
        fetched_ = buffer.get() + first - start;
}

// The values are checked while they are still in the processor's cache, which makes the checks nearly free.
void StoredBlocks::Reader::read(const Array& values) {
    const int64_t bytes = section_.half ? 2 * values.count : values.bytes();
    thread_local std::vector<uint16_t> halves;
    if (section_.half) halves.resize(std::max<size_t>(halves.size(), values.count));
    void* stored = section_.half ? static_cast<void*>(halves.data()) : values.data;
    try {
        if (fetched_) memcpy(stored, std::exchange(fetched_, fetched_ + bytes), bytes);
        if (!fetched_) section_.file->read_at(section_.byte_of(next_index_), stored, bytes);
    } catch (const Error& error) {
        throw DamagedFile(error.what());
    }
    if (section_.half) widen_halves(reinterpret_cast<float*>(values.data), halves.data(), values.count);
    if (!section_.checksums.empty()) checksum_.add(values.data, values.bytes());
    if (const int64_t bad = find_non_finite(values); bad >= 0) {
        throw DamagedFile(fmt::format("'{}' holds NaN or infinity at {}; use an earlier file", section_.file->path(),
                                      layout_.name_at_index(next_index_ + bad)));
    }
    next_index_ += values.count;
}

void StoredBlocks::Reader::skip_to(int64_t index) {
    constexpr int64_t kPart = 1 << 14;
    float buffer[kPart];
    while (next_index_ < index)
        read({reinterpret_cast<std::byte*>(buffer), section_.dtype, std::min(kPart, index - next_index_)});
}

void StoredBlocks::Reader::verify_checksum() {
    const auto [first, end] = block_.indices;
    skip_to(end);
    const int64_t number = (first - section_.indices.begin) / kBlockElements;
    if (section_.checksums.empty() || checksum_.value() == section_.checksums[number]) return;
    throw DamagedFile(fmt::format("'{}' is damaged: bytes {} to {} do not match their checksum; restore it from a copy",
                                  section_.file->path(), section_.byte_of(first), section_.byte_of(end) - 1));
}

void read_stored(const Array& into, const ParameterLayout& layout, const RangeSet& held, const StoredArray& array,
                 const char* what) {
    Progress progress(what, into.bytes());
    StoredBlocks blocks(layout, array, held);
    const auto read = [&](int64_t i) {
        StoredBlocks::Reader file(blocks, i);
        for (const Range& piece : blocks[i].pieces) {
            const Array to = held.part_of(into, piece);
            file.skip_to(layout.index_of(piece.begin));
            read_as(to, file, blocks[i].section->dtype);
            progress.advance(to.bytes());
        }
        file.verify_checksum();
    };
    parallel_for(int64_t(blocks.size()), read, blocks.threads());
}

void verify_stored(const ParameterLayout& layout, const StoredArray& array) {
    int64_t bytes = 0;
    for (const FileSection& section : array) bytes += section.bytes();
    Progress progress("verifying", bytes);
    StoredBlocks blocks(layout, array, RangeSet(layout.all()));
    const auto verify = [&](int64_t i) {
        StoredBlocks::Reader(blocks, i).verify_checksum();
        progress.advance(blocks[i].indices.size() * size_of(blocks[i].section->dtype));
    };
    parallel_for(int64_t(blocks.size()), verify, blocks.threads());
}

// It takes one thread: the kernel serialises writes to one file anyway, and training keeps the other cores.
std::vector<uint64_t> store(const File& file, int64_t first_byte, Download& source, const Range& indices,
                            Progress& progress) {
    std::vector<uint64_t> checksums;
    for (const Range& block : blocks_of(indices)) {
        const Array values = source.read(block);
        if (const int64_t bad = find_non_finite(values); bad >= 0) {
            fail("'{}' was not written, because {} is NaN or infinite; go on from an earlier checkpoint", file.path(),
                 source.layout().name_at_index(block.begin + bad));
        }
        checksums.push_back(Checksum().add(values.data, values.bytes()).value());
        file.write_at(first_byte, values.data, values.bytes());
        file.start_writeback(first_byte, values.bytes());
        first_byte += values.bytes();
        progress.advance(values.bytes());
    }
    return checksums;
}

}  // namespace llmc
