#include "llmc/train/reference_model.h"

#include <algorithm>

namespace llmc {
namespace {

using ScoredPair = ReferenceScores::Entry;

// A pair takes 32 bytes of a state file's manifest, which may have 256 MiB.
constexpr int64_t kMostPairs = 8000000;

// A message between ranks may have 16 MiB.
constexpr int64_t kPairsInAMessage = 1 << 19;

bool has_lower_key(const ScoredPair& a, const ScoredPair& b) { return a.key < b.key; }

const LogProbabilities* scores_of(const Pair& pair, const ReferenceScores& reference) {
    const std::vector<ScoredPair>& all = reference.entries;
    const auto found = std::lower_bound(all.begin(), all.end(), ScoredPair{pair.key, {}}, has_lower_key);
    return found != all.end() && found->key == pair.key ? &found->scores : nullptr;
}

std::vector<Corpus> corpora_of(const DataSources& data) {
    std::vector<Corpus> corpora;
    for (const Source& source : data.sources) {
        corpora.push_back(source.train);
        if (source.validation) corpora.push_back(*source.validation);
    }
    if (data.validation) corpora.push_back(*data.validation);
    return corpora;
}

void add_from_all_ranks(std::vector<ScoredPair>& all, const std::vector<ScoredPair>& mine, ProcessGroup& group) {
    const auto joined = [](const std::vector<std::string>& parts) {
        std::string whole;
        for (const std::string& part : parts) whole += part;
        return whole;
    };
    const std::string bytes = bytes_of(mine);
    const size_t part = kPairsInAMessage / group.size() * sizeof(ScoredPair);
    for (size_t at = 0;; at += part) {
        const auto more = values_in<ScoredPair>(group.exchange(bytes.substr(std::min(at, bytes.size()), part), joined));
        if (more.empty()) return;
        all.insert(all.end(), more.begin(), more.end());
    }
}

}  // namespace

void require_data_to_fit_dpo(const Options& options, const DataSources& data) {
    for (const Corpus& corpus : corpora_of(data)) {
        for (const TokenShard& shard : corpus.shards()) {
            if (shard.holds_pairs == (options.dpo > 0)) continue;
            if (shard.holds_pairs) {
                fail_usage("{} '{}' holds preference pairs, which only DPO trains on; give --dpo 0.1, or other data",
                           corpus.flag(), shard.path);
            }
            fail_usage(
                "--dpo needs preference pairs, and {} '{}' holds none; `gpt2tool prepare` makes them of records with "
                "\"prompt\", \"chosen\" and \"rejected\"",
                corpus.flag(), shard.path);
        }
    }
}

UnscoredPairs::UnscoredPairs(const RunConfig& run, const DataSources& data) : corpora_(corpora_of(data)) {
    const int64_t T = run.shape.T, step = run.resumed ? run.resumed->state.record.step : 0;
    if (const RunRecord* record = record_of(run)) known_ = record->reference;
    if (known_.entries.empty()) known_.step = step;

    int64_t tokens = 0, rows = 0, unscored = 0;
    for (const Corpus& corpus : corpora_) {
        corpus.require_row_length(T);
        tokens += corpus.tokens();
    }
    // A dry run only pretends to have other ranks.
    const World world = run.group.alone() ? World() : run.group.world();
    Progress progress("reading the pairs", tokens / world.size, stderr, Progress::Unit::Tokens);
    const auto look_at = [&](const Row& row) {
        Batch batch(1, T);
        read(batch, 0, row);
        progress.advance(T);
        const int64_t count = std::count_if(batch.pairs.begin(), batch.pairs.end(),
                                            [&](const Pair& pair) { return !scores_of(pair, known_); });
        if (count == 0) return;
        if (step != known_.step) {
            fail(
                "'{}' has pairs that are new to this run, and its reference, the model of step {}, is no longer there "
                "to score them; go on with the run's own data, or start a new run with -e RUN@{}, which takes that "
                "model as its reference",
                corpora_[row.corpus].shards()[row.shard].path, known_.step, step);
        }
        rows_.push_back(row);
        unscored += count;
    };
    run.group.share_errors<Error>([&] {
        for (size_t corpus = 0; corpus < corpora_.size(); corpus++) {
            for (size_t shard = 0; shard < corpora_[corpus].shards().size(); shard++) {
                for (int64_t first = 0; first < corpora_[corpus].shards()[shard].inputs(); first += T) {
                    if (rows++ % world.size == world.rank) look_at({corpus, shard, first});
                }
            }
        }
    });
    const int64_t pairs = int64_t(run.group.sum({double(unscored)})[0]) + int64_t(known_.entries.size());
    if (pairs > kMostPairs) fail("the data has {} pairs, and a run may have {}; use fewer shards", pairs, kMostPairs);
}

void UnscoredPairs::read(Batch& batch, int64_t b, const Row& row) {
    read_into(batch, b * batch.T, corpora_[row.corpus], row.shard, row.first, batch.T);
}

ReferenceScores UnscoredPairs::score(Replica& replica, const RunConfig& run) {
    const int64_t B = run.shape.B, T = run.shape.T, rows = int64_t(rows_.size());
    if (run.resumed && known_.entries.empty()) notice("--dpo takes the model of step {} as its reference", known_.step);
    std::vector<ScoredPair> mine;
    run.group.share_errors<Error>([&] {
        Progress progress("scoring the pairs with the reference model", rows * T, stderr, Progress::Unit::Tokens);
        for (int64_t first = 0; first < rows; first += B) {
            Batch batch(B, T);
            const int64_t count = std::min(B, rows - first);
            for (int64_t b = 0; b < count; b++) read(batch, b, rows_[first + b]);
            const std::vector<float> losses = replica.losses(batch);
            for (const Pair& pair : batch.pairs) mine.push_back({pair.key, pair.log_probabilities(losses)});
            progress.advance(count * T);
        }
    });
    ReferenceScores reference = std::move(known_);
    std::vector<ScoredPair>& all = reference.entries;
    add_from_all_ranks(all, mine, run.group);
    // Copies of a pair may differ in their last digits, so all ranks keep the same one: the first.
    std::stable_sort(all.begin(), all.end(), has_lower_key);
    all.erase(std::unique(all.begin(), all.end(), [](const auto& a, const auto& b) { return a.key == b.key; }),
              all.end());
    return reference;
}

void look_up_references(Batch& batch, const ReferenceScores& reference) {
    for (Pair& pair : batch.pairs) {
        const LogProbabilities* scores = scores_of(pair, reference);
        if (!scores) fail("a shard of pairs has changed since the run began; restore it, and go on with -y 1");
        pair.reference = *scores;
    }
}

PairScore score_pairs(const BatchLosses& losses_of, ValidationLoader& loader, const ReferenceScores& reference,
                      const RunConfig& run) {
    ProcessGroup& group = run.group;
    const int64_t B = run.shape.B;
    double loss = 0, pairs = 0;
    Preferences preferences;
    group.share_errors<DataError>([&] {
        for (int64_t row = group.rank() * B; row < loader.distinct_rows(); row += group.size() * B) {
            Batch batch(B, loader.T());
            loader.read(batch, row);  // no row of a masked shard is repeated
            look_up_references(batch, reference);
            const std::vector<float> losses = losses_of(batch);
            for (const Pair& pair : batch.pairs) {
                const PairLoss one(pair, losses, run.options.dpo);
                loss += one.loss;
                preferences.add(one.preferences);
                pairs++;
            }
        }
    });
    const std::vector<double> sums = group.sum({loss, pairs});
    return {sums[0] / sums[1], mean_over_ranks(preferences, sums[1], group)};
}

Preferences mean_over_ranks(const Preferences& sums, double all_pairs, ProcessGroup& group) {
    const std::vector<double> all = group.sum({sums.chosen_reward, sums.rejected_reward, sums.accuracy});
    return {all[0] / all_pairs, all[1] / all_pairs, all[2] / all_pairs};
}

}  // namespace llmc
