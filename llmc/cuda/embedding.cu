#include <numeric>
#include <vector>

#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

// A warp sums 4 packs of columns over 8 rows at a time, because one token may fill thousands of rows.
constexpr int kPacksPerWarp = 4, kRowsPerWarp = kWarp / kPacksPerWarp, kColumnsPerWarp = kPacksPerWarp * kPack;

__global__ void embed_kernel(floatX* x, const int32_t* tokens, const floatX* wte, const floatX* wpe,
                             const int32_t* positions, int64_t N, int64_t T, int64_t C) {
    const int64_t index = thread_in_grid() * kPack, n = index / C, c = index % C;
    if (n >= N) return;
    const int64_t position = positions ? positions[n] : n % T;
    Pack sum = load(wte + tokens[n] * C + c);
    if (wpe) sum += load(wpe + position * C + c);
    store(x + index, sum);
}

__global__ void gather_kernel(floatX* y, const floatX* x, const int32_t* rows, int64_t N, int64_t C) {
    const int64_t index = thread_in_grid() * kPack, n = index / C;
    if (n < N) store(y + index, rows[n] < 0 ? Pack{} : load(x + rows[n] * C + index % C));
}

__global__ void position_gradient_kernel(GradSink dwpe, const floatX* dx, int64_t B, int64_t sequence_size) {
    const int64_t index = thread_in_grid() * kPack;
    if (index >= sequence_size) return;
    Pack sum{};
#pragma unroll 4
    for (int64_t b = 0; b < B; b++) sum += load(dx + b * sequence_size + index);
    dwpe.add(index, sum);
}

struct TokenGroups {
    const int32_t* rows;    // of dx, sorted by token
    const int32_t* tokens;  // of each group
    const int32_t* starts;  // of each group in `rows`, and the end of the last
    int64_t count;
};

__global__ void token_gradient_kernel(GradSink dwte, const floatX* dx, TokenGroups groups, int64_t C) {
    const int64_t warp = thread_in_grid() / kWarp, warps_per_group = ceil_div(C, kColumnsPerWarp);
    const int64_t group = warp / warps_per_group;
    if (group >= groups.count) return;
    const int64_t lane = thread_in_block() % kWarp;
    const int64_t c = warp % warps_per_group * kColumnsPerWarp + lane % kPacksPerWarp * kPack;
    const int64_t end = c < C ? groups.starts[group + 1] : 0;
    Pack sum{};
#pragma unroll 4
    for (int64_t i = groups.starts[group] + lane / kPacksPerWarp; i < end; i += kRowsPerWarp) {
        sum += load(dx + groups.rows[i] * C + c);
    }
    sum = warp_sum<kPacksPerWarp>(sum);
    if (lane < kPacksPerWarp && c < C) dwte.add(groups.tokens[group] * C + c, sum);
}

// A counting sort on the host, which is ahead of the device here and has the time. With `keeps_empty`, every value
// below `vocabulary` has a group.
TokenGroups upload_groups(const Ops::State& s, Tensor<const int32_t, 2> host_tokens, int64_t vocabulary,
                          bool keeps_empty) {
    const int64_t N = host_tokens.size();
    std::vector<int32_t> next(vocabulary + 1), tokens, starts, packed(N);
    for (int64_t n = 0; n < N; n++) {
        if (host_tokens.data[n] >= 0) next[host_tokens.data[n] + 1]++;
    }
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (int32_t token = 0; token < vocabulary; token++) {
        if (next[token] == next[token + 1] && !keeps_empty) continue;
        tokens.push_back(token);
        starts.push_back(next[token]);
    }
    starts.push_back(next[vocabulary]);
    for (int32_t n = 0; n < N; n++) {
        if (host_tokens.data[n] >= 0) packed[next[host_tokens.data[n]]++] = n;
    }

    packed.insert(packed.end(), tokens.begin(), tokens.end());
    packed.insert(packed.end(), starts.begin(), starts.end());
    auto* on_device = s.scratch<int32_t>();
    s.device.upload(on_device, packed.data(), int64_t(packed.size() * sizeof(int32_t)));
    const auto count = int64_t(tokens.size());
    return {on_device, on_device + N, on_device + N + count, count};
}

}  // namespace

void Ops::embed(Out<2> x, Tensor<const int32_t, 2> tokens, In<2> wte, In<2> wpe, const int32_t* positions) {
    launch(state_->stream, embed_kernel, grid_for(x.size() / kPack), x.data, tokens.data, wte.data, wpe.data, positions,
           x.shape[0], tokens.shape[1], x.shape[1]);
}

void Ops::gather_rows(Out<2> y, In<2> x, const std::vector<int32_t>& host_rows) {
    auto* rows = state_->scratch<int32_t>();
    state_->device.upload(rows, host_rows.data(), y.shape[0] * int64_t{sizeof(int32_t)});
    launch(state_->stream, gather_kernel, grid_for(y.size() / kPack), y.data, x.data, rows, y.shape[0], y.shape[1]);
}

void Ops::embed_backward(const Grad<2>& dwte, const Grad<2>& dwpe, In<2> dx, Tensor<const int32_t, 2> host_tokens,
                         const int32_t* host_positions) {
    const int64_t B = host_tokens.shape[0], T = host_tokens.shape[1], C = dx.shape[1];
    const auto add_by_group = [&](const Grad<2>& table, const TokenGroups& groups) {
        if (groups.count == 0) return;
        launch(state_->stream, token_gradient_kernel, grid_for(groups.count * ceil_div(C, kColumnsPerWarp) * kWarp),
               GradSink(table), dx.data, groups, C);
    };
    if (dwpe.data && host_positions) {
        add_by_group(dwpe, upload_groups(*state_, {host_positions, {B, T}}, T, /*keeps_empty=*/true));
    } else if (dwpe.data) {
        launch(state_->stream, position_gradient_kernel, grid_for(T * C / kPack), GradSink(dwpe), dx.data, B, T * C);
    }
    add_by_group(dwte, upload_groups(*state_, host_tokens, dwte.shape[0], /*keeps_empty=*/false));
}

}  // namespace llmc
