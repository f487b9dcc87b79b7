#include "llmc/model/stored.h"

#include <algorithm>

#include "llmc/base/checksum.h"
#include "llmc/base/convert.h"
#include "llmc/base/parallel.h"

namespace llmc {
namespace {

// More add no speed, and each has buffers of its own.
constexpr int kMostReaders = 32;
constexpr int64_t kMostBlockBytes = kBlockElements * size_of(DType::FP32);

// Passes one block's elements, in order, to wherever `fill` is called on.
using Destination =
    std::function<void(const StoredRange&, int64_t first_index, int64_t count, const Upload::Producer& fill)>;

void read_block(const ParameterLayout& layout, const StoredRange& range, int64_t block, HostMemory& buffer,
                const Destination& destination) {
    const int64_t first = block * kBlockElements, count = std::min(kBlockElements, range.count - first);
    const int64_t offset = range.offset + first * size_of(range.dtype), bytes = count * size_of(range.dtype);
    const char* path = range.reader->file().path().c_str();
    BlockReader::Cursor cursor(*range.reader, offset, bytes, buffer, kMostBlockBytes);
    Checksum checksum;
    // Each part is checked while it is still in the cache, which makes the checks nearly free.
    destination(range, range.first_index + first, count, [&](const Array& values, int64_t first_index) {
        try {
            cursor.read(values.data, values.bytes());
        } catch (const Error& error) {
            throw DamagedFile(error.what());
        }
        if (!range.checksums.empty()) checksum.add(values.data, values.bytes());
        if (const int64_t bad = find_non_finite(values); bad >= 0) {
            throw DamagedFile(strprintf("'%s' holds NaN or infinity at %s; use an earlier file", path,
                                        layout.name_of(first_index + bad).c_str()));
        }
    });
    if (range.checksums.empty() || checksum.value() == range.checksums[block]) return;
    throw DamagedFile(strprintf("'%s' is damaged: bytes %ld to %ld do not match their checksum; restore it from a copy",
                                path, offset, offset + bytes - 1));
}

void read_blocks(const ParameterLayout& layout, const StoredArray& array, const Destination& destination) {
    std::vector<std::pair<const StoredRange*, int64_t>> blocks;
    for (const StoredRange& range : array) {
        for (int64_t block = 0; block * kBlockElements < range.count; block++) blocks.emplace_back(&range, block);
    }
    // A disk is only fast with many reads in flight, however few the cores.
    const bool cached = std::all_of(array.begin(), array.end(), [](const StoredRange& range) {
        return range.reader->file().is_cached(range.offset + range.bytes() / 2);
    });
    const int readers = std::min(cached ? thread_count() : Upload::most_threads(), kMostReaders);
    std::vector<HostMemory> buffers(readers);
    const auto task = [&](int64_t i) {
        read_block(layout, *blocks[i].first, blocks[i].second, buffers[thread_index()], destination);
    };
    parallel_for(int64_t(blocks.size()), task, readers);
}

}  // namespace

void load_stored(Upload& upload, const ParameterLayout& layout, const StoredArray& array) {
    read_blocks(layout, array,
                [&](const StoredRange& range, int64_t first, int64_t count, const Upload::Producer& fill) {
                    for (const Piece& piece : layout.pieces(first, count)) upload.write(piece, range.dtype, fill);
                });
}

void verify_stored(const ParameterLayout& layout, const StoredArray& array) {
    int64_t bytes = 0;
    for (const StoredRange& range : array) bytes += range.bytes();
    Progress progress("verifying", bytes);
    std::vector<std::vector<std::byte>> buffers(kMostReaders);
    read_blocks(layout, array,
                [&](const StoredRange& range, int64_t first, int64_t count, const Upload::Producer& fill) {
                    std::vector<std::byte>& buffer = buffers[thread_index()];
                    buffer.resize(count * size_of(range.dtype));
                    fill({buffer.data(), range.dtype, count}, first);
                    progress.advance(int64_t(buffer.size()));
                });
}

// One thread: writes to one file take turns in the kernel anyway, and training keeps the other cores.
std::vector<uint64_t> store(const File& file, int64_t offset, Download& source, Progress* progress) {
    std::vector<uint64_t> checksums;
    const int64_t total = source.layout().parameter_count();
    for (int64_t first = 0; first < total; first += kBlockElements) {
        const Array values = source.read(first, std::min(kBlockElements, total - first));
        if (const int64_t bad = find_non_finite(values); bad >= 0) {
            fail("'%s' was not written, because %s is NaN or infinite; go on from an earlier checkpoint",
                 file.path().c_str(), source.layout().name_of(first + bad).c_str());
        }
        checksums.push_back(Checksum().add(values.data, values.bytes()).value());
        file.write_at(offset, values.data, values.bytes());
        file.start_writeback(offset, values.bytes());
        offset += values.bytes();
        if (progress) progress->advance(values.bytes());
    }
    return checksums;
}

}  // namespace llmc
