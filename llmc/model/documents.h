// Tells the ops where the documents of a batch begin.
#pragma once
#include "llmc/data/loader.h"
#include "llmc/ops.h"

namespace llmc {

// The int32 values that the table takes for each token: its position, at most one start, and room for the last end.
constexpr int64_t kDocumentTableWords = 3;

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
