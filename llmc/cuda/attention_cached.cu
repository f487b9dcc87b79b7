// Attention for one new token over a cache of earlier ones.
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

constexpr int kKeyLanes = 16;  // a pack each, which covers the widest head
constexpr int kKeyGroups = kThreads / kKeyLanes;

// A block a head. Each group of lanes takes every 16th key, with a softmax of its own; then they merge.
__global__ void cached_attention_kernel(floatX* y, const floatX* cache, int T, int64_t C, int D) {
    __shared__ Pack weighted[kKeyGroups][kKeyLanes];
    const int group = thread_in_block() / kKeyLanes, lane = thread_in_block() % kKeyLanes;
    const bool has_columns = lane * kPack < D;
    const floatX* mine = cache + block_in_grid() * D + lane * kPack;
    const Pack q = has_columns ? load(mine + (T - 1) * 3 * C) : Pack{};

    Pack out{};
    float largest = Max::kIdentity, sum = 0;
    for (int first = 0; first < T; first += kKeyGroups) {
        const int t = first + group;
        const bool reads = has_columns && t < T;
        const Pack k = reads ? load(mine + t * 3 * C + C) : Pack{}, v = reads ? load(mine + t * 3 * C + 2 * C) : Pack{};
        float score = 0;
        for (int i = 0; i < kPack; i++) score += q[i] * k[i];
        score = warp_reduce<Sum, kKeyLanes>(score) * rsqrtf(float(D));
        if (t >= T) continue;
        const float before = largest;
        largest = fmaxf(largest, score);
        const float fade = __expf(before - largest), p = __expf(score - largest);
        sum = sum * fade + p;
        for (int i = 0; i < kPack; i++) out[i] = out[i] * fade + p * v[i];
    }
    const float fade = __expf(largest - block_reduce<Max>(largest));
    const float denominator = block_reduce<Sum>(lane == 0 ? sum * fade : 0);
    for (int i = 0; i < kPack; i++) weighted[group][lane][i] = out[i] * fade / denominator;
    __syncthreads();
    if (group != 0 || !has_columns) return;
    Pack total{};
    for (auto& of_group : weighted) total += of_group[lane];
    store(y + block_in_grid() * D + lane * kPack, total);
}

}  // namespace

void cached_attention(const Ops::State& s, const AttentionActivations& a) {
    const auto shape = AttentionShape::of(a);
    const int64_t C = shape.H * shape.D;
    launch(s.stream, cached_attention_kernel, {shape.H}, a.y.data, a.qkv.data - a.past * 3 * C, int(a.past + 1), C,
           int(shape.D));
}

}  // namespace llmc
