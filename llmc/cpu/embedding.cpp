#include <numeric>
#include <vector>

#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

// table[row_of[n]] += dx[n]. All that goes to one row is summed first, so that a BF16 gradient is rounded once.
void add_by_row(const Grad<2>& table, In<2> dx, const int32_t* row_of) {
    const int64_t N = dx.shape[0], C = dx.shape[1];
    std::vector<int64_t> order(N);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return row_of[a] < row_of[b]; });
    for_each_row(N, C, [&](int64_t i) {
        const int32_t row = row_of[order[i]];
        if (row < 0) return;
        if (i > 0 && row_of[order[i - 1]] == row) return;  // the first of the equal ones does the work
        thread_local Scratch scratch;
        float* sum = scratch.get(C);
        std::fill_n(sum, C, 0.F);
        for (; i < N && row_of[order[i]] == row; i++) add_row(sum, dx.data + order[i] * C, C);
        add_to_gradient(table, row * C, sum, C);
    });
}

}  // namespace

void Ops::embed(Out<2> x, Tensor<const int32_t, 2> tokens, In<2> wte, In<2> wpe, const int32_t* positions) {
    const int64_t T = tokens.shape[1], C = x.shape[1];
    for_each_row(tokens.size(), C, [&](int64_t n) {
        const floatX* token = wte.data + tokens.data[n] * C;
        if (wpe.data) store_sum(x.data + n * C, token, wpe.data + (positions ? positions[n] : n % T) * C, C);
        if (!wpe.data) std::copy_n(token, C, x.data + n * C);
    });
}

void Ops::gather_rows(Out<2> y, In<2> x, const std::vector<int32_t>& host_rows) {
    const int64_t C = y.shape[1];
    for_each_row(y.shape[0], C, [&](int64_t n) {
        host_rows[n] < 0 ? std::fill_n(y.data + n * C, C, floatX{})
                         : std::copy_n(x.data + host_rows[n] * C, C, y.data + n * C);
    });
}

void Ops::embed_backward(const Grad<2>& dwte, const Grad<2>& dwpe, In<2> dx, Tensor<const int32_t, 2> host_tokens,
                         const int32_t* host_positions) {
    add_by_row(dwte, dx, host_tokens.data);
    if (!dwpe.data) return;
    const int64_t T = host_tokens.shape[1], C = dx.shape[1];
    std::vector<int32_t> positions(host_tokens.size());
    for (int64_t n = 0; n < host_tokens.size(); n++) positions[n] = host_positions ? host_positions[n] : int32_t(n % T);
    add_by_row(dwpe, dx, positions.data());
    // A sum that begins here does so also at the positions that no document reaches.
    std::vector<float> zeros(C);
    for (int64_t t = *std::max_element(positions.begin(), positions.end()) + 1; t < T && dwpe.begins; t++)
        add_to_gradient(dwpe, t * C, zeros.data(), C);
}

}  // namespace llmc
