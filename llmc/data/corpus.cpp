#include "llmc/data/corpus.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "llmc/base/bin_header.h"
#include "llmc/base/checksum.h"
#include "llmc/base/error.h"

namespace llmc {
namespace {

// Enough to catch the wrong tokenizer at once, without reading a terabyte first.
constexpr int64_t kTokensCheckedAhead = 1 << 16;

// Part of the checkpoint format.
constexpr int64_t kFingerprintTokens = 1 << 16;

// This delays the start by little, and spares llm.c's shards of 200 MB.
constexpr int64_t kBytesWatchedAhead = 1 << 27;

TokenShard open_masked_shard(const File& file, const Tokenizer& tokenizer, int64_t V) {
    const BinHeader header = read_header(file, Magic::MaskedShard, "");
    if (header[1] != 1 && header[1] != 2)
        fail("'{}' has masked shard format version {}, and only 1 and 2 can be read; use a newer release", file.path(),
             header[1]);
    const int64_t rows = header[2], T = header[3];
    if (rows < 0 || T < 1 || T > 1 << 20)
        fail("'{}' is damaged: its header has {} rows of {} tokens; prepare the data again", file.path(), rows, T);
    check_file_size(file, kHeaderBytes + 4 * rows * (T + 1));
    TokenShard shard{file.path(), rows * (T + 1), 4, nullptr, T, header[4] != 0};
    if (header[1] == 1) shard.unmarked_starts = std::make_shared<RecordStarts>(tokenizer, V);
    return shard;
}

TokenShard open_shard(const char* flag, const File& file) {
    const bool wide = has_magic(file, Magic::WideShard);
    const std::string remedy = fmt::format("give {} token shards or plain text. {}", flag, how_to_convert(file.path()));
    const BinHeader header = read_header(file, wide ? Magic::WideShard : Magic::Shard, remedy.c_str());
    if (const int32_t version = wide ? 7 : 1; header[1] != version) {
        fail("'{}' has shard format version {}, and only {} can be read; tokenize the data again", file.path(),
             header[1], version);
    }
    TokenShard shard{file.path(), uint32_t(header[2]), wide ? 4 : 2, nullptr};
    check_file_size(file, kHeaderBytes + shard.tokens * shard.token_bytes);
    return shard;
}

}  // namespace

std::string how_to_convert(const std::string& path) {
    return fmt::format(
        "`gpt2tool prepare '{}' -o data` makes shards of bare token ids (nanoGPT's .bin, or .npy), tables and "
        "compressed text",
        path);
}

Corpus::Corpus(const char* flag, const std::vector<std::string>& paths, int64_t V, const Tokenizer& tokenizer)
    : flag_(flag), V_(V) {
    std::vector<int32_t> tokens(kTokensCheckedAhead);
    for (const std::string& path : paths) {
        const File file = File::open_to_read(path);
        TokenShard& shard = shards_.emplace_back(
            has_magic(file, Magic::MaskedShard) ? open_masked_shard(file, tokenizer, V) : open_shard(flag, file));
        shard.watched = WatchedFile(file);
        read(shards_.size() - 1, 0, std::min(shard.tokens, kTokensCheckedAhead), tokens.data());
    }
}

void Corpus::watch_ahead() {
    int64_t bytes_left = kBytesWatchedAhead;
    for (const TokenShard& shard : shards_) {
        const int64_t bytes = shard.tokens * shard.token_bytes;
        if (bytes > bytes_left) continue;
        shard.watched.watch_all(File::open_to_read(shard.path));
        bytes_left -= bytes;
    }
}

int64_t Corpus::tokens() const {
    int64_t total = 0;
    for (const TokenShard& shard : shards_) total += shard.masked_T > 0 ? shard.inputs() : shard.tokens;
    return total;
}

bool Corpus::is_masked() const {
    return std::any_of(shards_.begin(), shards_.end(), [](const TokenShard& shard) { return shard.masked_T > 0; });
}

void Corpus::require_row_length(int64_t T) const {
    for (const TokenShard& shard : shards_) {
        if (shard.masked_T == 0 || shard.masked_T == T) continue;
        fail(
            "{0} '{1}' was packed into rows of {2} tokens, and -t is {3}; use -t {2}, or `gpt2tool prepare --seq-len "
            "{3}`",
            flag_, shard.path, shard.masked_T, T);
    }
}

std::string Corpus::read_bytes(const TokenShard& shard, int64_t first, int64_t count) const {
    if (shard.text) return shard.text->substr(first * shard.token_bytes, count * shard.token_bytes);
    if (!open_ || open_->path() != shard.path) open_ = std::make_shared<File>(File::open_to_read(shard.path));
    return shard.watched.read(*open_, kHeaderBytes + first * shard.token_bytes, count * shard.token_bytes);
}

void Corpus::read(size_t shard, int64_t first, int64_t count, int32_t* out) try {
    const TokenShard& source = shards_[shard];
    const std::string bytes = read_bytes(source, first, count);
    for (int64_t i = 0; i < count; i++) {
        uint32_t id = 0;
        source.token_bytes == 2 ? memcpy(&id, &bytes[2 * i], 2) : memcpy(&id, &bytes[4 * i], 4);
        out[i] = int32_t(id);
        if (source.masked_T > 0) id &= source.unmarked_starts ? INT32_MAX : kIdBits;
        if (id >= V_) {
            fail(
                "'{}' has the token id {} at position {}, and the model's vocabulary is {}; the shard is damaged, or "
                "was made with another tokenizer: tokenize the data again, or use a model with a larger vocabulary",
                source.path, id, first + i, V_);
        }
    }
    if (source.unmarked_starts && count == source.masked_T + 1) source.unmarked_starts->mark({out, {count}});
} catch (const Error& error) {
    throw DataError(error.what());
}

std::vector<uint64_t> Corpus::fingerprints() const {
    std::vector<uint64_t> prints;
    for (const TokenShard& shard : shards_) {
        Checksum checksum;
        checksum.add(&shard.tokens, sizeof shard.tokens);
        if (shard.text) {
            checksum.add(shard.text->data(), shard.tokens * shard.token_bytes);
        } else {
            const int64_t count = std::min(shard.tokens, kFingerprintTokens);
            for (const int64_t first : {int64_t{0}, shard.tokens - count})
                checksum.add(read_bytes(shard, first, count).data(), count * shard.token_bytes);
        }
        prints.push_back(checksum.value());
    }
    return prints;
}

bool Corpus::arrange_as(const std::vector<uint64_t>& wanted, std::vector<uint64_t>& prints) {
    std::multimap<uint64_t, TokenShard> unplaced;
    for (size_t i = 0; i < prints.size(); i++) unplaced.emplace(prints[i], shards_[i]);
    std::vector<TokenShard> arranged;
    for (const uint64_t print : wanted) {
        const auto found = unplaced.lower_bound(print);
        if (found == unplaced.end() || found->first != print) return false;
        arranged.push_back(unplaced.extract(found).mapped());
    }
    if (!unplaced.empty()) return false;
    shards_ = arranged;
    prints = wanted;
    return true;
}

void Corpus::drop_shards_without_a_batch(int64_t batch_tokens) {
    const auto by_length = [](const TokenShard& a, const TokenShard& b) { return a.tokens < b.tokens; };
    const TokenShard& longest = *std::max_element(shards_.begin(), shards_.end(), by_length);
    if (longest.tokens <= batch_tokens) {
        fail("{} '{}' has {} tokens to train on, and one micro-batch needs {}; lower -b or -t, or use more data", flag_,
             longest.path, longest.tokens, batch_tokens + 1);
    }
    const auto is_short = [&](const TokenShard& shard) {
        if (shard.tokens > batch_tokens) return false;
        notice("skipping '{}': it has {} tokens, and one micro-batch needs {}", shard.path, shard.tokens,
               batch_tokens + 1);
        return true;
    };
    shards_.erase(std::remove_if(shards_.begin(), shards_.end(), is_short), shards_.end());
}

}  // namespace llmc
