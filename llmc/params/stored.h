// An array of parameters as files hold it: by ascending index, in blocks that each have a checksum.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "llmc/base/checksum.h"
#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/params/sharding.h"
#include "llmc/params/transfer.h"

namespace llmc {

// A file's content is not what was written. An older checkpoint may still be good.
struct DamagedFile : Error {
    using Error::Error;
};

// The part of a file that holds the elements with these indices.
struct FileSection {
    std::shared_ptr<File> file;
    int64_t first_byte = 0;
    DType dtype = DType::FP32;
    Range indices;
    std::vector<uint64_t> checksums;  // one for each block; none in llm.c's files
    bool half = false;                // the file holds FP16, which is read as FP32

    int64_t bytes() const { return byte_of(indices.end) - first_byte; }
    int64_t byte_of(int64_t index) const { return first_byte + (index - indices.begin) * (half ? 2 : size_of(dtype)); }
};

// Sections that cover every parameter once. Only a Hugging Face model's may differ in dtype.
using StoredArray = std::vector<FileSection>;

// Which rank reads what. If the array is one section, each takes a run of whole blocks, so that together they read
// every byte once. If several ranks saved it, each takes what it owns, which on as many ranks is its own file.
std::vector<Shard> shards_to_read(const Sharding& sharding, const StoredArray& array);

// The blocks that hold some of the `wanted` parameters, for the threads of an OpenMP loop to read.
class StoredBlocks {
public:
    struct Block {
        const FileSection* section;
        Range indices;
        std::vector<Range> pieces;  // the wanted ones, in the file's order
    };

    StoredBlocks(const ParameterLayout& layout, const StoredArray& array, const RangeSet& wanted);

    size_t size() const { return blocks_.size(); }
    const Block& operator[](size_t i) const { return blocks_[i]; }
    int threads() const { return int(buffers_.size()); }

    // One thread's pass over a block. It throws DamagedFile if the file cannot be read, on a value that is not finite,
    // and on a wrong checksum.
    class Reader {
    public:
        Reader(StoredBlocks& blocks, size_t i);

        void read(const Array& values);
        void skip_to(int64_t index);  // what is skipped is still read, for its checks
        void verify_checksum();

    private:
        const ParameterLayout& layout_;
        const Block& block_;
        const FileSection& section_;
        int64_t next_index_;
        const std::byte* fetched_ = nullptr;  // the whole block, if it was read with direct I/O
        Checksum checksum_;
    };

private:
    const ParameterLayout& layout_;
    std::vector<Block> blocks_;
    std::vector<HostMemory> buffers_;  // one for each thread
};

// Reads the `held` parameters into an array in host memory, in that array's dtype.
void read_stored(const Array& into, const ParameterLayout& layout, const RangeSet& held, const StoredArray& array,
                 const char* what);

// Reads every byte for those checks alone.
void verify_stored(const ParameterLayout& layout, const StoredArray& array);

// Writes those elements from `first_byte` on, and returns their blocks' checksums. It refuses values that are not
// finite.
std::vector<uint64_t> store(const File& file, int64_t first_byte, Download& source, const Range& indices,
                            Progress& progress);

}  // namespace llmc
