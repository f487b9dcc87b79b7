#pragma once
#include "llmc/data/loader.h"

namespace llmc {

// Each sequence is cut into documents of these lengths, in turn, if there are any.
inline Batch packed_batch(int64_t B, int64_t T, const std::vector<int32_t>& lengths) {
    Batch batch(B, T);
    for (int64_t n = 1, document = 0; n < B * T && !lengths.empty(); n++) {
        const bool begins = n % T == 0 || batch.positions[n - 1] + 1 == lengths[document % lengths.size()];
        batch.positions[n] = begins ? 0 : batch.positions[n - 1] + 1;
        document += int64_t(begins);
    }
    return batch;
}

}  // namespace llmc
