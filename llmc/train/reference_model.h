// DPO's reference is the model as the run begins. It scores every pair once, before the first step, and the checkpoints
// carry the scores. So no second model is ever in memory, and a resumed run needs no earlier weights.
#pragma once
#include "llmc/infer/evaluation.h"
#include "llmc/train/data_sources.h"

namespace llmc {

// Fails unless the data is all pairs with --dpo, and has none without it.
void require_data_to_fit_dpo(const Options& options, const DataSources& data);

// This rank's share of the rows with a pair that the run's checkpoint has no score for.
class UnscoredPairs {
public:
    // Reads the rows. Fails if there are such pairs, and the weights are no longer the reference's.
    UnscoredPairs(const RunConfig& run, const DataSources& data);

    // The checkpoint's scores, with those of all the ranks' rows added.
    ReferenceScores score(Replica& replica, const RunConfig& run);

private:
    struct Row {
        size_t corpus, shard;
        int64_t first;
    };
    void read(Batch& batch, int64_t b, const Row& row);

    ReferenceScores known_;
    std::vector<Corpus> corpora_;
    std::vector<Row> rows_;
};

// Gives each of the batch's pairs its reference scores.
void look_up_references(Batch& batch, const ReferenceScores& reference);

struct PairScore {
    double loss = 0;
    Preferences preferences;
};

// The means over the pairs in the loader's rows, which the ranks share.
PairScore score_pairs(const BatchLosses& losses_of, ValidationLoader& loader, const ReferenceScores& reference,
                      const RunConfig& run);

// The mean over all the ranks' pairs, from this rank's sums.
Preferences mean_over_ranks(const Preferences& sums, double all_pairs, ProcessGroup& group);

}  // namespace llmc
