// The loss of one record, on the tokens that `gpt2tool prepare` would make its targets.
#pragma once
#include "llmc/infer/evaluation.h"
#include "llmc/infer/records.h"

namespace llmc {

// Tokens that the model reads in one pass.
struct ScoredRow {
    std::vector<int32_t> tokens;
    std::vector<bool> is_target;
};

class RecordEncoder {
public:
    RecordEncoder(Tokenizer& tokenizer, int64_t T) : tokenizer_(tokenizer), T_(T) {}

    // A text is cut into consecutive rows. An answer needs its whole question, so there a longer row is an error.
    std::vector<ScoredRow> rows_of(const Record& record);

private:
    std::vector<ScoredRow> text_rows(const std::string& text);
    ScoredRow completion_row(const std::string& prompt, const std::string& completion);
    std::vector<ScoredRow> answer_rows(const Record& record);
    ScoredRow row_after(const std::vector<int32_t>& prompt, std::vector<int32_t> whole) const;

    Tokenizer& tokenizer_;
    int64_t T_;
    std::optional<ChatTemplate> chat_;
};

struct RecordScore {
    double log_probability = 0;
    int64_t targets = 0;
};

// Each row has a pass of its own, whose shape follows from that row alone.
RecordScore score_rows(const BatchLosses& losses_of, const std::vector<ScoredRow>& rows, int64_t T);

}  // namespace llmc
