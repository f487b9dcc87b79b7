// Tokens to read from: llm.c's shard files, or encoded text in memory.
#pragma once
#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/data/masked_rows.h"
#include "llmc/data/watched_file.h"

namespace llmc {

// The data failed in the middle of a run. The model is still good, and worth saving.
struct DataError : Error {
    using Error::Error;
};

// A sequence of tokens: a shard file, or encoded text in memory.
struct TokenShard {
    std::string path;
    int64_t tokens = 0;
    int64_t token_bytes = 2;
    std::shared_ptr<const std::string> text;  // the tokens of a text, as a file would hold them; null for a file
    int64_t masked_T = 0;      // a shard with a loss mask is rows of this many inputs, and one token more
    bool holds_pairs = false;  // its records are a chosen answer, a rejected one, a chosen one, and so on
    std::shared_ptr<const RecordStarts> unmarked_starts{};  // of a masked shard of version 1
    mutable WatchedFile watched{};

    int64_t inputs() const {
        return masked_T > 0 ? tokens / (masked_T + 1) * masked_T : std::max<int64_t>(tokens - 1, 0);
    }
};

// The advice for a file that is neither a shard nor text.
std::string how_to_convert(const std::string& path);

class Corpus {
public:
    // Checks every header and size, and the first tokens of every shard. `flag` is for messages.
    Corpus(const char* flag, const std::vector<std::string>& paths, int64_t V, const Tokenizer& tokenizer);

    Corpus(const char* flag, std::vector<TokenShard> texts, int64_t V)
        : flag_(flag), V_(V), shards_(std::move(texts)) {}

    const std::vector<TokenShard>& shards() const { return shards_; }
    int64_t tokens() const;
    bool is_text() const { return shards_[0].text != nullptr; }
    bool is_masked() const;  // any of its shards
    const char* flag() const { return flag_; }

    // Reads up to 128 MiB of whole shard files, so that a later change to any part of those is seen.
    void watch_ahead();

    // Fails if a masked shard was made for another T.
    void require_row_length(int64_t T) const;

    // Throws DataError on an id that the model lacks, or on a file that has changed since it was checked.
    // A masked shard gives its words with their marks, which are complete if one whole row is read.
    void read(size_t shard, int64_t first, int64_t count, int32_t* out);

    // A hash of each shard's length and its first and last tokens (of all, for text). Its name plays no part.
    std::vector<uint64_t> fingerprints() const;

    // If `prints`, the shards' fingerprints, are a permutation of `wanted`, reorders both to match and returns true.
    bool arrange_as(const std::vector<uint64_t>& wanted, std::vector<uint64_t>& prints);

    // Drops, with a notice, the shards too short for one micro-batch. Fails if that is all of them.
    void drop_shards_without_a_batch(int64_t batch_tokens);

private:
    std::string read_bytes(const TokenShard& shard, int64_t first, int64_t count) const;

    const char* flag_;
    int64_t V_;
    std::vector<TokenShard> shards_;
    mutable std::shared_ptr<File> open_;  // the shard last read; there may be too many to keep all open
};

}  // namespace llmc
