// Batches, in llm.c's order.
#pragma once
#include <cstdint>
#include <numeric>
#include <vector>

#include "llmc/base/tensor.h"
#include "llmc/data/corpus.h"
#include "llmc/data/pairs.h"
#include "llmc/random/mt19937.h"

namespace llmc {

// On the host. Each target is the token after its input, or kNoTarget.
struct Batch {
    static constexpr int32_t kNoTarget = -1;

    Batch(int64_t B, int64_t T) : B(B), T(T), inputs(B * T), targets(B * T, kNoTarget), positions(B * T) {
        for (int64_t b = 0; b < B; b++) std::iota(&positions[b * T], &positions[b * T] + T, 0);
    }
    Tensor<const int32_t, 2> input_rows() const { return {inputs.data(), {B, T}}; }

    int64_t B, T;
    std::vector<int32_t> inputs, targets;
    std::vector<int32_t> positions;  // of each input in its document: a whole row, or one record of a packed row
    bool masked = false;             // it has rows with a loss mask, so many of its targets may be absent
    std::vector<Pair> pairs;         // if there are any, the loss is theirs, and not the targets'
};

// Reads `count` inputs, from the shard's input `first` on, and their targets into the batch from element `at` on.
// Of a masked shard it takes one whole row.
void read_into(Batch& batch, int64_t at, Corpus& corpus, size_t shard, int64_t first, int64_t count);

struct MixSource {
    uint64_t fingerprint = 0;
    double weight = 1;
    int64_t drawn_before = 0;  // rows, before the order's first step
};

// How a run's files were split. The values are part of the checkpoint format.
enum class SplitRule {
    AsMatched = 1,         // all that a pattern matches is trained on, but for the end of its texts, joined by name
    ByNameAndContent = 2,  // names give the splits, or else validation is drawn by content
};

// These numbers and the shards decide the rows of every step. B and `ranks` keep the values that the run started with,
// so that a run resumed with other values still sees the same tokens in each step.
struct DataOrder {
    int64_t B = 0, T = 0, ranks = 1;
    int64_t seed = 0;
    bool shuffle = true;  // without it, every step has the first rows
    int64_t tokens_per_step = 0;
    int64_t first_step = 0;
    std::vector<MixSource> sources{};  // none in llm.c's order
    SplitRule split_rule = SplitRule::ByNameAndContent;

    int64_t first_row(int64_t step) const { return shuffle ? (step - first_step) * (tokens_per_step / T) : 0; }
};

// An endless sequence of training rows.
class Loader {
public:
    explicit Loader(DataOrder order) : order_(std::move(order)) {}
    virtual ~Loader() = default;

    const DataOrder& order() const { return order_; }

    // Reads `rows` rows of the sequence into a batch of any size.
    virtual void read(Batch& batch, int64_t first_row, int64_t rows) = 0;

protected:
    DataOrder order_;
};

// llm.c's order: rank 0's first micro-batch, rank 1's, ..., then each one's second, and so on.
class TrainLoader : public Loader {
public:
    TrainLoader(Corpus corpus, const DataOrder& order);

    const Corpus& corpus() const { return corpus_; }

    // Seeking backwards replays the shuffles from the start.
    void read(Batch& batch, int64_t first_row, int64_t rows) override;

private:
    // One rank's position in the data. It shuffles the shards at each epoch, and a shard's samples on entering it.
    struct Cursor {
        Mt19937 rng;
        std::vector<uint32_t> shards, samples;
        size_t shards_entered;
        int64_t first_sample;  // of the current shard, counted from the start of the run
    };

    Cursor start_cursor(int64_t rank) const;
    void enter_next_shard(Cursor& cursor) const;

    Corpus corpus_;
    std::vector<Cursor> cursors_;
};

// Reads some batches of a corpus, the same ones at every evaluation.
class ValidationLoader {
public:
    enum class Coverage {
        WholeBatches,    // as in llm.c: drops a shard's last partial batch, unless it is the only one, and may wrap
                         // around
        EveryTokenOnce,  // the result is then the same at any B
        SpreadRows,      // single rows, evenly spaced over all the shards. Masked shards are always read so
    };

    // `batches` of -1 is all of them.
    ValidationLoader(Corpus corpus, int64_t B, int64_t T, int64_t batches, Coverage coverage = Coverage::WholeBatches);

    const Corpus& corpus() const { return corpus_; }
    int64_t T() const { return T_; }
    int64_t distinct_rows() const { return distinct_batches() * B_; }

    // Fills an empty batch, of any B, from that row on. Returns how often each of its rows counts: more than
    // once where `batches` outruns the data and wraps around.
    std::vector<int64_t> read(Batch& batch, int64_t first_row);

    int64_t total_targets() const;  // those behind a mask too

private:
    struct BatchSource {
        size_t shard;
        int64_t first, targets;
    };
    void spread_rows();
    int64_t distinct_batches() const { return int64_t(sources_.size()); }
    int64_t repeats(int64_t index) const { return ceil_div(batches_ - index, distinct_batches()); }

    Corpus corpus_;
    std::vector<BatchSource> sources_;
    int64_t B_, T_, batches_;
};

}  // namespace llmc
