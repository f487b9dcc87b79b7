// Tells the ops where the documents of a batch begin.
#pragma once
#include "llmc/data/loader.h"
#include "llmc/ops.h"

namespace llmc {

// The int32 values that the table of a batch of N tokens takes: a position for each, and as many starts and one more.
constexpr int64_t document_table_size(int64_t N) { return 2 * N + 1; }

inline Documents upload_documents(Device& device, Span<int32_t> table, const Batch& batch) {
    const int64_t N = batch.B * batch.T;
    if (std::count(batch.positions.begin(), batch.positions.end(), 0) == batch.B) return {};
    std::vector<int32_t> words = batch.positions;
    for (int32_t n = 0; n <= N; n++) {
        if (n == N || batch.positions[n] == 0) words.push_back(n);
    }
    device.upload(table.data, words.data(), int64_t(words.size() * sizeof(int32_t)));
    const int32_t last_position = *std::max_element(batch.positions.begin(), batch.positions.end());
    return {table.data, table.data + N, int64_t(words.size()) - N - 1, last_position + 1};
}

}  // namespace llmc
