// Attention for one new token of each sequence, over a cache of earlier ones. A block for each head would leave most of
// the card idle, so several blocks share a head's keys, each with a softmax of its own, and a second kernel merges
// those.
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

constexpr int kKeyLanes = 16;  // a pack each, which covers the widest head
constexpr int kKeyGroups = kThreads / kKeyLanes;

// Over some of the keys, with p = exp(score - largest): the sum of p v, and that of p.
struct alignas(16) PartialSoftmax {
    float weighted[kKeyLanes * kPack];
    float largest, sum;
};

// A thread copies one pack of a prompt's keys and values.
__global__ void cache_prompt_kernel(floatX* cache, const floatX* qkv, AttentionShape s) {
    const int64_t index = thread_in_grid() * kPack, width = 2 * s.K * s.D;
    if (index < s.T * width)
        store(cache + index, load(qkv + index / width * s.qkv_width() + s.H * s.D + index % width));
}

__global__ void cached_attention_kernel(PartialSoftmax* partials, floatX* caches, const floatX* rows,
                                        const int32_t* positions, int splits, int64_t window, AttentionShape s) {
    __shared__ Pack weighted[kKeyGroups][kKeyLanes];
    const int group = thread_in_block() / kKeyLanes, lane = thread_in_block() % kKeyLanes, D = int(s.D);
    const int64_t sequence = block_in_grid() / splits / s.H, head = block_in_grid() / splits % s.H;
    const int split = int(block_in_grid() % splits), last = positions[sequence];
    const int64_t values_after = s.K * D, column = head / (s.H / s.K) * D + int64_t{lane} * kPack;
    const floatX* qkv = rows + sequence * s.qkv_width();
    const bool has_columns = lane * kPack < D, fills_cache = head % (s.H / s.K) == 0;
    const Pack q = has_columns ? load(qkv + head * D + lane * kPack) : Pack{};

    Pack out{};
    float largest = Max::kIdentity, sum = 0;
    for (int first = split * kKeyGroups; first <= last; first += splits * kKeyGroups) {
        const int t = first + group;
        floatX* cached = caches + (sequence * window + t) * 2 * values_after + column;
        const floatX* key = t == last ? qkv + s.H * D + column : cached;
        Pack k{}, v{};
        if (has_columns && t <= last) k = load(key), v = load(key + values_after);
        if (has_columns && t == last && fills_cache) store(cached, k), store(cached + values_after, v);
        float score = 0;
        for (int i = 0; i < kPack; i++) score += q[i] * k[i];
        score = warp_reduce<Sum, kKeyLanes>(score) * rsqrtf(float(D));
        if (t > last) continue;
        const float before = largest;
        largest = fmaxf(largest, score);
        const float fade = __expf(before - largest), p = __expf(score - largest);
        sum = sum * fade + p;
        for (int i = 0; i < kPack; i++) out[i] = out[i] * fade + p * v[i];
    }
    const float block_largest = block_reduce<Max>(largest), fade = __expf(largest - block_largest);
    for (int i = 0; i < kPack; i++) weighted[group][lane][i] = out[i] * fade;
    const float block_sum = block_reduce<Sum>(lane == 0 ? sum * fade : 0);  // its barriers publish `weighted` too
    if (group != 0) return;
    Pack total{};
    for (auto& of_group : weighted) total += of_group[lane];
    PartialSoftmax& partial = partials[block_in_grid()];
    store(partial.weighted + lane * kPack, total);
    if (lane == 0) partial.largest = block_largest, partial.sum = block_sum;
}

// A block a head, a warp for each pack of its columns, and a lane for each split.
__global__ void merge_softmaxes_kernel(floatX* y, const PartialSoftmax* partials, int splits, int D) {
    const int split = thread_in_block() % kWarp, column = thread_in_block() / kWarp * kPack;
    const PartialSoftmax& partial = partials[block_in_grid() * splits + split % splits];
    Pack weighted = load(partial.weighted + column);
    const float largest = warp_reduce<Max>(partial.largest);
    const float fade = split < splits ? __expf(partial.largest - largest) : 0;
    const float factor = fade / warp_reduce<Sum>(partial.sum * fade);
    for (int i = 0; i < kPack; i++) weighted[i] *= factor;
    weighted = warp_sum(weighted);
    if (split == 0) store(y + block_in_grid() * D + column, weighted);
}

}  // namespace

void cache_prompt(const Ops::State& s, const AttentionActivations& a) {
    const auto shape = AttentionShape::of(a);
    launch(s.stream, cache_prompt_kernel, grid_for(shape.T * a.cache.shape[2] / kPack), a.cache.data, a.qkv.data,
           shape);
}

void cached_attention(const Ops::State& s, const AttentionActivations& a) {
    const auto shape = AttentionShape::of(a);
    // The splits decide the order of the sums, so they do not follow the number of sequences.
    const int splits = std::clamp(2 * s.multiprocessors / int(shape.H), 1, kWarp), D = int(shape.D);
    auto* partials = s.scratch<PartialSoftmax>();
    // A large batch takes turns in the scratch.
    const int64_t at_once = s.scratch_memory.bytes() / (shape.H * splits * int64_t{sizeof(PartialSoftmax)});
    for (int64_t first = 0; first < shape.B; first += at_once) {
        const int64_t B = std::min(at_once, shape.B - first);
        launch(s.stream, cached_attention_kernel, {B * shape.H * splits}, partials, a.cache.slice(first, B).data,
               a.qkv.slice(first, B).data, a.positions + first, splits, a.cache.shape[1], shape);
        launch(s.stream, merge_softmaxes_kernel, {B * shape.H, D / kPack * kWarp}, a.y.slice(first, B).data, partials,
               splits, D);
    }
}

}  // namespace llmc
