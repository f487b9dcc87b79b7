#include "llmc/data/loader.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "llmc/base/checksum.h"
#include "llmc/base/error.h"

namespace llmc {
namespace {

std::vector<uint32_t> identity_order(size_t size) {
    std::vector<uint32_t> items(size);
    std::iota(items.begin(), items.end(), 0);
    return items;
}

// `row` has the words of the batch's inputs from `at` on, and one more. Only its padding has no target.
void add_pairs(Batch& batch, int64_t at, const std::vector<int32_t>& row, const TokenShard& shard, int64_t first) {
    const int64_t T = shard.masked_T;
    std::vector<int64_t> starts{0};
    size_t records = 0;  // with a target
    bool answered = false;
    for (int64_t i = 1; i <= T + 1; i++) {
        if (i <= T && (row[i] & kStartBit) == 0) {
            answered = answered || (row[i] & kTargetBit) != 0;
        } else if (answered || i <= T) {
            starts.push_back(i);
            records += size_t(std::exchange(answered, false));
        }
    }
    if (records == 0 || records % 2 != 0 || starts.size() != records + 1) {
        throw DataError(fmt::format("'{}' is damaged: its row {} does not hold whole pairs; prepare the data again",
                                    shard.path, first / T));
    }
    for (size_t r = 0; r < records; r += 2) {
        const int64_t begin = starts[r], end = starts[r + 2];
        const uint64_t key = Checksum().add(&row[begin], (end - begin) * int64_t{sizeof(int32_t)}).value();
        batch.pairs.push_back({at + begin, at + starts[r + 1], at + std::min(end, T), key});
    }
}

}  // namespace

void read_into(Batch& batch, int64_t at, Corpus& corpus, size_t shard, int64_t first, int64_t count) {
    const int64_t masked_T = corpus.shards()[shard].masked_T;
    std::vector<int32_t> tokens(count + 1);
    corpus.read(shard, masked_T > 0 ? first + first / masked_T : first, count + 1, tokens.data());
    for (int64_t i = 0; i < count; i++) {
        const bool is_target = masked_T == 0 || (tokens[i + 1] & (kTargetBit | kStartBit)) == kTargetBit;
        batch.inputs[at + i] = tokens[i] & kIdBits;
        batch.targets[at + i] = is_target ? tokens[i + 1] & kIdBits : Batch::kNoTarget;
        if (masked_T > 0 && i > 0)
            batch.positions[at + i] = (tokens[i] & kStartBit) != 0 ? 0 : batch.positions[at + i - 1] + 1;
    }
    batch.masked = batch.masked || masked_T > 0;
    if (corpus.shards()[shard].holds_pairs) add_pairs(batch, at, tokens, corpus.shards()[shard], first);
}

TrainLoader::TrainLoader(Corpus corpus, const DataOrder& order) : Loader(order), corpus_(std::move(corpus)) {
    corpus_.drop_shards_without_a_batch(order.B * order.T * order.ranks);
    for (int64_t rank = 0; rank < order.ranks; rank++) cursors_.push_back(start_cursor(rank));
}

TrainLoader::Cursor TrainLoader::start_cursor(int64_t rank) const {
    const size_t shards = corpus_.shards().size();
    return {Mt19937(uint32_t(order_.seed + rank)), identity_order(shards), {}, shards, 0};
}

void TrainLoader::enter_next_shard(Cursor& cursor) const {
    if (cursor.shards_entered == cursor.shards.size()) {
        if (order_.shuffle) shuffle(cursor.shards, cursor.rng);
        cursor.shards_entered = 0;
    }
    const TokenShard& shard = corpus_.shards()[cursor.shards[cursor.shards_entered++]];
    cursor.first_sample += int64_t(cursor.samples.size());
    cursor.samples = identity_order((shard.tokens - 1) / (order_.B * order_.T * order_.ranks));
    if (order_.shuffle) shuffle(cursor.samples, cursor.rng);
}

void TrainLoader::read(Batch& batch, int64_t first_row, int64_t rows) {
    const int64_t B = order_.B, T = order_.T, P = order_.ranks;
    for (int64_t done = 0; done < rows;) {
        const int64_t row = first_row + done, sample = row / (B * P), rank = row / B % P;
        Cursor& cursor = cursors_[rank];
        if (sample < cursor.first_sample) cursor = start_cursor(rank);
        while (sample >= cursor.first_sample + int64_t(cursor.samples.size())) enter_next_shard(cursor);

        const int64_t index = cursor.samples[sample - cursor.first_sample];
        const int64_t taken = std::min(B - row % B, rows - done);
        read_into(batch, done * T, corpus_, cursor.shards[cursor.shards_entered - 1],
                  ((index * P + rank) * B + row % B) * T, taken * T);
        done += taken;
    }
}

ValidationLoader::ValidationLoader(Corpus corpus, int64_t B, int64_t T, int64_t batches, Coverage coverage)
    : corpus_(std::move(corpus)), B_(B), T_(T), batches_(batches) {
    const bool every_token = coverage == Coverage::EveryTokenOnce;
    const bool spreads = coverage == Coverage::SpreadRows || corpus_.is_masked();
    if (spreads) spread_rows();
    if (!spreads && batches < 0) batches_ = every_token ? INT64_MAX : std::max<int64_t>(corpus_.tokens() / (B * T), 1);
    for (size_t i = 0; !spreads && i < corpus_.shards().size(); i++) {
        const TokenShard& shard = corpus_.shards()[i];
        for (int64_t first = 0; first < shard.tokens - 1 && distinct_batches() < batches_; first += B * T) {
            const int64_t targets = std::min(shard.tokens - 1 - first, B * T);
            if (targets < B * T && !every_token) {
                if (first > 0) break;
                notice("'{}' has {} tokens to validate on, fewer than a batch of {}; using a partial batch", shard.path,
                       shard.tokens, B * T);
            }
            sources_.push_back({i, first, targets});
        }
    }
    if (every_token) batches_ = distinct_batches();
    if (sources_.empty()) {
        fail("'{}' has {} tokens to validate on, and at least 2 are needed; give it more data, or train with -v 0",
             corpus_.shards()[0].path, corpus_.shards()[0].tokens);
    }
}

// Each row then counts as a batch of its own, and none is read twice.
void ValidationLoader::spread_rows() {
    corpus_.require_row_length(T_);
    int64_t rows = 0, rows_before = 0;
    for (const TokenShard& shard : corpus_.shards()) rows += ceil_div(shard.inputs(), T_);
    batches_ = batches_ < 0 || batches_ > rows / B_ ? rows : batches_ * B_;
    B_ = 1;
    size_t shard = 0;
    for (int64_t i = 0; i < batches_; i++) {
        const auto row = int64_t(__int128_t{i} * rows / batches_);
        while ((row - rows_before) * T_ >= corpus_.shards()[shard].inputs())
            rows_before += ceil_div(corpus_.shards()[shard++].inputs(), T_);
        const int64_t first = (row - rows_before) * T_;
        sources_.push_back({shard, first, std::min(T_, corpus_.shards()[shard].inputs() - first)});
    }
}

std::vector<int64_t> ValidationLoader::read(Batch& batch, int64_t first_row) {
    std::vector<int64_t> weights(batch.B);
    for (int64_t b = 0; b < batch.B && first_row + b < distinct_rows(); b++) {
        const int64_t index = (first_row + b) / B_, skipped = (first_row + b) % B_ * T_;
        const BatchSource& source = sources_[index];
        if (skipped < source.targets)
            read_into(batch, b * T_, corpus_, source.shard, source.first + skipped,
                      std::min(T_, source.targets - skipped));
        weights[b] = repeats(index);
    }
    return weights;
}

int64_t ValidationLoader::total_targets() const {
    int64_t total = 0;
    for (int64_t i = 0; i < distinct_batches(); i++) total += repeats(i) * sources_[i].targets;
    return total;
}

}  // namespace llmc
