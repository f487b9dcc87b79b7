// Scores a model on validation data and on HellaSwag.
#pragma once
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "llmc/data/loader.h"
#include "llmc/ranks/process_group.h"

namespace llmc {

// The loss at each position of a batch, whose shape may be any with no more tokens than the model was set up for.
using BatchLosses = std::function<std::vector<float>(const Batch&)>;

// Rows are padded to a multiple of this. Few distinct shapes mean few plans for the matrix library.
constexpr int64_t kLengthStep = 16;

struct Score {
    double loss = 0;  // the mean over the targets
    int64_t targets = 0;

    // These leave out special tokens, which stand for no bytes. Both are means over all targets, and NaN where the
    // tokenizer does not know the tokens.
    double text_loss = 0, bytes = 0;
    double bits_per_byte() const { return text_loss / bytes / M_LN2; }
};

// Over the loader's rows, which the ranks share, B at a time.
Score score(const BatchLosses& losses_of, ValidationLoader& loader, const Tokenizer& tokenizer, int64_t B,
            ProcessGroup& group);

// Of four endings, the model chooses the one whose tokens have the lowest mean loss.
class HellaSwag {
public:
    // A row that does not fit T tokens is a usage error, since a score without its start would not be HellaSwag's.
    HellaSwag(const std::string& path, int64_t V, int64_t T);

    int64_t examples() const { return int64_t(labels_.size()); }

    // Among this rank's examples.
    int64_t count_correct(const BatchLosses& losses_of, int64_t batch_tokens, World world = {}) const;

private:
    struct Row {
        std::vector<int32_t> tokens;  // the context, then the ending
        int64_t ending;
    };

    int64_t T_;
    std::vector<Row> rows_;  // four an example
    std::vector<int> labels_;
};

}  // namespace llmc
