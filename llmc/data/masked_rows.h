// The words of a masked shard: rows of whole records, with their answers marked.
#pragma once
#include <cstdint>
#include <vector>

#include "llmc/base/file.h"
#include "llmc/base/tensor.h"
#include "llmc/tokenizer/tokenizer.h"

namespace llmc {

constexpr int32_t kTargetBit = INT32_MIN;  // the model is trained to predict this token
constexpr int32_t kStartBit = 1 << 30;     // a record begins here, or the row's padding
constexpr int32_t kIdBits = kStartBit - 1;

// Version 1 has no kStartBit. Its records open with an end-of-text token that is no target, but so does a chat go on
// after an answer that is not trained on. An answer never ends a line, and a record's last unanswered turn always does.
class RecordStarts {
public:
    RecordStarts(const Tokenizer& tokenizer, int64_t V) : ends_a_line_(V) {
        for (int32_t id = 0; id < V; id++) ends_a_line_[id] = ends_with(tokenizer.decode(id), "\n");
    }

    void mark(Span<int32_t> row) const {
        const int32_t end_of_text = row.data[0];
        bool has_target = false;  // as every record does
        for (int64_t t = 1; t < row.size(); t++) {
            const int32_t before = row.data[t - 1] & kIdBits;
            has_target = has_target || (row.data[t] & kTargetBit) != 0;
            if (!has_target || row.data[t] != end_of_text || (before != end_of_text && !ends_a_line_[before])) continue;
            row.data[t] |= kStartBit;
            has_target = false;
        }
    }

private:
    std::vector<bool> ends_a_line_;
};

}  // namespace llmc
