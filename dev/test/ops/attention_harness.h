// What the tests of the attention kernels share: operands on the device, and the FP64 results for them.
#pragma once
#include "dev/test/ops/harness.h"
#include "llmc/data/loader.h"
#include "llmc/model/documents.h"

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

struct AttentionOpTest : OpTest {
    struct Case {
        AttentionActivations a;
        Out<2> dy, dqkv;
        reference::Attended want;
    };

    Case random_case(const AttentionShape& s, const std::vector<int32_t>& lengths, double sigma) {
        const int64_t N = s.B * s.T, C = s.H * s.D, width = s.qkv_width();
        const Batch batch = packed_batch(s.B, s.T, lengths);
        const auto table = put(std::vector<int32_t>(kDocumentTableWords * N), {kDocumentTableWords * N});
        const AttentionActivations a{random({N, width}, sigma), nans({N, C}), nans<float>({s.B, s.H, s.T}),
                                     upload_documents(device, table, batch)};
        const auto dy = random({N, C});
        const std::vector<int32_t> positions = a.documents ? batch.positions : std::vector<int32_t>();
        return {a, dy, nans({N, width}), reference::attention(get(a.qkv), get(dy), s.T, s.H, s.D, positions, s.K)};
    }
};

}  // namespace llmc
