// The kernels of our flash attention on tensor cores, in BF16. As in attention_plain.cu, the backward pass is one
// kernel for the queries and one for the keys and values, so that each result has one writer and the same bits on every
// run. Scores are kept in units of log 2.
#pragma once
#include "llmc/cuda/attention_flash_tiles.cuh"

namespace llmc::flash {

struct Problem {
    int B, T, H, K;
    int group;           // H / K
    int heads_together;  // whose blocks take turns
    float scale;         // of the scores

    // For each token, how many of its document come before it, and after it. Null if each sequence is one document.
    const int32_t *before, *after;
};

struct Range {
    int first, end;
};

enum class Owns { Queries, Keys };

// The head and the rows that this block owns, and which streamed rows they see.
template <class P, Owns Side>
struct Block {
    static constexpr bool kOwnsQueries = Side == Owns::Queries;
    const Problem& p;
    int b, head, key_head;            // a block that owns keys goes through the query heads from `head` on
    int first, warp_row, warp_first;  // the block's first row; and the warp's, in the block and in the sequence
    Range streamed;
    Range seen_by_any, seen_by_all;  // of this warp's rows

    // Among the heads that run together, blocks with the most work start first: late queries, early keys.
    __device__ __forceinline__ explicit Block(const Problem& problem) : p(problem) {
        const uint32_t heads = kOwnsQueries ? p.H : p.K, tiles = uint32_t(p.T - 1) / P::kBlockRows + 1;
        const uint32_t earlier = blockIdx.x / (p.heads_together * tiles) * p.heads_together;
        const uint32_t together = min(p.heads_together, int(p.B * heads - earlier));
        const uint32_t place = blockIdx.x - earlier * tiles, tile = place / together, own = earlier + place % together;
        b = int(own / heads);
        head = int(kOwnsQueries ? own % heads : own % heads * p.group);
        key_head = int(kOwnsQueries ? own % heads / p.group : own % heads);
        first = int(kOwnsQueries ? tiles - 1 - tile : tile) * P::kBlockRows;

        // The shuffle tells the compiler that the whole warp agrees, and so takes every branch on this together.
        warp_row = __shfl_sync(0xffffffff, thread_in_block() / kWarp, 0) * P::kWarpRows;
        warp_first = first + warp_row;

        // Neither end of a row's range ever moves back from one row to the next.
        streamed = {seen_by(first).first / P::kStep * P::kStep, seen_by(first + P::kBlockRows - 1).end};
        const Range top = seen_by(warp_first), bottom = seen_by(warp_first + P::kWarpRows - 1);
        seen_by_any = {top.first, warp_first < p.T ? bottom.end : 0};
        seen_by_all = {bottom.first, top.end};
    }

    __device__ __forceinline__ Range seen_by(int row) const {
        const int t = min(row, p.T - 1);
        if (kOwnsQueries) return {p.before ? t - p.before[token(t)] : 0, t + 1};
        return {t, p.after ? t + 1 + p.after[token(t)] : p.T};
    }

    __device__ __forceinline__ int64_t token(int t) const { return int64_t{b} * p.T + t; }
    __device__ __forceinline__ int64_t by_head(int t) const { return (int64_t{b} * p.H + head) * p.T + t; }
    __device__ __forceinline__ int64_t in_lse(int t) const { return p.before ? token(t) * p.H + head : by_head(t); }

    template <class E>
    __device__ __forceinline__ Head<E> among(E* tensor, int heads, int h) const {
        return {tensor + (token(0) * heads + h) * P::kD, uint32_t(heads * P::kD * sizeof(bf16)), p.T};
    }
    template <class E>
    __device__ __forceinline__ Head<E> queries(E* qkv) const {
        return among(qkv, p.H + 2 * p.K, head);
    }
    template <class E>
    __device__ __forceinline__ Head<E> keys(E* qkv) const {
        return among(qkv, p.H + 2 * p.K, p.H + key_head);
    }
    template <class E>
    __device__ __forceinline__ Head<E> values(E* qkv) const {
        return among(qkv, p.H + 2 * p.K, p.H + p.K + key_head);
    }
    template <class E>
    __device__ __forceinline__ Head<E> outputs(E* y) const {
        return among(y, p.H, head);
    }

    // Hides the columns that lie before each row's range, or past it.
    template <bool Past>
    __device__ __forceinline__ void hide(Scores<P>& scores, int from) const {
        int top = warp_first;
#ifdef __CUDA_ARCH__
        asm volatile("" : "+r"(top));  // few steps come here, so nothing of this should wait in a register
#endif
#pragma unroll
        for (int i = 0; i < P::kLaneRows; i++) {
            const Range seen = seen_by(top + lane_row(i));
            const int edge = (Past ? seen.end : seen.first) - from - lane_column(0);
#pragma unroll
            for (int j = 0; j < scores.kLaneColumns; j++) {
                if ((j / 2 * 8 + j % 2 >= edge) == Past) scores(i, j) = -INFINITY;
            }
        }
    }

    // own rows^T, where `rows` are the streamed ones that start at `from`. What a row does not see is -infinity.
    __device__ __forceinline__ Scores<P> scores(const OwnRows<P>& own, Row<P::kD>* rows, int from) const {
        Scores<P> s{};
        add_dot_rows(s, own, rows);
        if (from < seen_by_all.first) hide<false>(s, from);
        if (from + P::kStep > seen_by_all.end) hide<true>(s, from);
        return s;
    }

    // Calls start(stage, later head, first row) for each tile but the first, which must be on its way to stage 0, and
    // use(stage, row in the tile, row in the sequence) for each step that this warp sees something of.
    template <class Start, class Use>
    __device__ __forceinline__ void stream(Start start, Use use) const {
        const int heads = kOwnsQueries ? 1 : p.group;
        int later = 0, next = streamed.first, stage = 0;
#pragma unroll 1
        do {
            const int from = next;
            next += P::kStreamed;
            if (next >= streamed.end) next = streamed.first, later++;
            finish_copies();
            if (later < heads) start(stage ^ 1, later, next);
#pragma unroll 1
            for (int row = 0; row < P::kStreamed; row += P::kStep) {
                if (from + row < seen_by_any.end && from + row + P::kStep > seen_by_any.first)
                    use(stage, row, from + row);
            }
            stage ^= 1;
        } while (later < heads);
        if (P::kKeeps) __syncthreads();  // the results leave through the second stage
    }
};

template <class P>
__global__ void __launch_bounds__(P::kThreads, P::kBlocksAtOnce)
    forward_kernel(bf16* y, float* lse, const bf16* qkv, Problem problem) {
    auto& shared = shared_memory<Shared<P, 1>>();
    const Block<P, Owns::Queries> block(problem);
    const auto start = [&](int stage, int /*later*/, int from) {
        start_tile<P, P::kStreamed>(shared.streamed(stage, 0), block.keys(qkv), 0, from);
        start_tile<P, P::kStreamed>(shared.streamed(stage, 1), block.values(qkv), 0, from);
    };
    start_tile<P, P::kBlockRows>(shared.own(0), block.queries(qkv), 0, block.first);
    start(0, 0, block.streamed.first);
    if (P::kKeeps) finish_copies();
    const OwnRows<P> q(shared.own(0) + block.warp_row);

    const float scale = problem.scale * kLog2e;
    Sums<P, P::kD> out{};
    float largest[P::kLaneRows], sum[P::kLaneRows] = {};
    for (float& value : largest) value = Max::kIdentity;
    block.stream(start, [&](int stage, int row, int from) {
        Scores<P> p = block.scores(q, shared.streamed(stage, 0) + row, from);
        float fade[P::kLaneRows];
#pragma unroll
        for (int i = 0; i < P::kLaneRows; i++) {
            float top = p(i, 0);
#pragma unroll
            for (int j = 1; j < p.kLaneColumns; j++) top = fmaxf(top, p(i, j));
            top = fmaxf(largest[i], warp_reduce<Max, 4>(top) * scale);
            fade[i] = fast_exp2(largest[i] - top);
            largest[i] = top;
            sum[i] *= fade[i];
        }
        out.each([&](float& value, int i, int /*j*/) { value *= fade[i]; });
        p.each([&](float& value, int i, int /*j*/) { sum[i] += value = fast_exp2(value * scale - largest[i]); });
        add_weighted_rows(out, p, shared.streamed(stage, 1) + row);
    });

#pragma unroll
    for (int i = 0; i < P::kLaneRows; i++) {
        const int t = block.warp_first + lane_row(i);
        const float denominator = warp_reduce<Sum, 4>(sum[i]);
        if (t < problem.T && lane() % 4 == 0) lse[block.in_lse(t)] = (largest[i] + __log2f(denominator)) * (1 / kLog2e);
        sum[i] = __fdividef(1, denominator);
    }
    out.each([&](float& value, int i, int /*j*/) { value *= sum[i]; });
    store_rows(block.outputs(y), block.warp_first, out, shared.own(0) + block.warp_row);
}

// With p = softmax(scores) and dp = dy v^T: dscores = p (dp - delta), where delta = dy . y for each query. This kernel
// also writes each query's terms, -lse and -delta, for the next one. They lie as (B, H, T).
template <class P>
__global__ void __launch_bounds__(P::kThreads, P::kBlocksAtOnce)
    query_gradient_kernel(bf16* dqkv, float2* query_terms, const bf16* dy, const bf16* y, const float* lse,
                          const bf16* qkv, Problem problem) {
    auto& shared = shared_memory<Shared<P, 2>>();
    const Block<P, Owns::Queries> block(problem);
    const auto start = [&](int stage, int /*later*/, int from) {
        start_tile<P, P::kStreamed>(shared.streamed(stage, 0), block.keys(qkv), 0, from);
        start_tile<P, P::kStreamed>(shared.streamed(stage, 1), block.values(qkv), 0, from);
    };
    start_tile<P, P::kBlockRows>(shared.own(0), block.queries(qkv), 0, block.first);
    start_tile<P, P::kBlockRows>(shared.own(1), block.outputs(dy), 0, block.first);
    start(0, 0, block.streamed.first);

    // The four lanes of a row share out its packs.
    constexpr int kPacks = (P::kD / kPack + 3) / 4;
    const auto column = [](int pack) { return (4 * pack + lane() % 4) * kPack; };
    Packed<bf16> outputs[P::kLaneRows][kPacks] = {};
    float2 terms[P::kLaneRows];
#pragma unroll
    for (int i = 0; i < P::kLaneRows; i++) {
        const int t = min(block.warp_first + lane_row(i), problem.T - 1);
        terms[i].x = -kLog2e * lse[block.in_lse(t)];
#pragma unroll
        for (int pack = 0; pack < kPacks; pack++) {
            if (column(pack) < P::kD) outputs[i][pack] = fetch(block.outputs(y).row(t) + column(pack));
        }
    }
    finish_copies();
#pragma unroll
    for (int i = 0; i < P::kLaneRows; i++) {
        float delta = 0;
#pragma unroll
        for (int pack = 0; pack < kPacks; pack++) {
            if (column(pack) >= P::kD) continue;
            const Pack a = unpack(outputs[i][pack]),
                       b = load(&shared.own(1)[block.warp_row + lane_row(i)].at[column(pack)]);
            for (int c = 0; c < kPack; c++) delta += a[c] * b[c];
        }
        terms[i].y = -warp_reduce<Sum, 4>(delta);
        const int t = block.warp_first + lane_row(i);
        if (t < problem.T && lane() % 4 == 0) query_terms[block.by_head(t)] = terms[i];
    }
    const OwnRows<P> q(shared.own(0) + block.warp_row), dout(shared.own(1) + block.warp_row);

    const float scale = problem.scale * kLog2e;
    Sums<P, P::kD> dq{};
    block.stream(start, [&](int stage, int row, int from) {
        Scores<P> s = block.scores(q, shared.streamed(stage, 0) + row, from), ds;
        ds.each([&](float& value, int i, int /*j*/) { value = terms[i].y; });
        add_dot_rows(ds, dout, shared.streamed(stage, 1) + row);
        ds.each([&](float& value, int i, int j) { value *= fast_exp2(s(i, j) * scale + terms[i].x); });
        add_weighted_rows(dq, ds, shared.streamed(stage, 0) + row);
    });
    dq.each([&](float& value, int /*i*/, int /*j*/) { value *= problem.scale; });
    store_rows(block.queries(dqkv), block.warp_first, dq, shared.own(0) + block.warp_row);
}

// The scores are transposed here: a row is a key, and a column a query.
template <class P>
__global__ void __launch_bounds__(P::kThreads, P::kBlocksAtOnce)
    key_value_gradient_kernel(bf16* dqkv, const float2* query_terms, const bf16* dy, const bf16* qkv, Problem problem) {
    static_assert(P::kStreamed <= P::kThreads);
    auto& shared = shared_memory<Shared<P, 2>>();
    const Block<P, Owns::Keys> block(problem);
    const float2* first_terms = whole(query_terms + block.by_head(0));
    const auto start = [&](int stage, int later, int from) {
        start_tile<P, P::kStreamed>(shared.streamed(stage, 0), block.queries(qkv), later, from);
        start_tile<P, P::kStreamed>(shared.streamed(stage, 1), block.outputs(dy), later, from);
        if (const int i = thread_in_block(); i < P::kStreamed) {
            start_copy<sizeof(float2)>(reinterpret_cast<float2*>(shared.query_terms[stage]) + i,
                                       first_terms + uint32_t(later * problem.T + min(from + i, problem.T - 1)));
        }
    };
    start_tile<P, P::kBlockRows>(shared.own(0), block.keys(qkv), 0, block.first);
    start_tile<P, P::kBlockRows>(shared.own(1), block.values(qkv), 0, block.first);
    start(0, 0, block.streamed.first);
    if (P::kKeeps) finish_copies();
    const OwnRows<P> k(shared.own(0) + block.warp_row), v(shared.own(1) + block.warp_row);

    const float scale = problem.scale * kLog2e;
    Sums<P, P::kD> dk{}, dv{};
    block.stream(start, [&](int stage, int row, int from) {
        Scores<P> p = block.scores(k, shared.streamed(stage, 0) + row, from), ds{};
        float4 terms[P::kStep / 8];  // of two neighbours each
#pragma unroll
        for (int n = 0; n < P::kStep / 8; n++) terms[n] = shared.query_terms[stage][row / 2 + 4 * n + lane() % 4];
        p.each([&](float& value, int /*i*/, int j) {
            value = fast_exp2(value * scale + (j % 2 ? terms[j / 2].z : terms[j / 2].x));
        });
        add_weighted_rows(dv, p, shared.streamed(stage, 1) + row);
        add_dot_rows(ds, v, shared.streamed(stage, 1) + row);
        ds.each(
            [&](float& value, int i, int j) { value = p(i, j) * (value + (j % 2 ? terms[j / 2].w : terms[j / 2].y)); });
        add_weighted_rows(dk, ds, shared.streamed(stage, 0) + row);
    });
    dk.each([&](float& value, int /*i*/, int /*j*/) { value *= problem.scale; });
    store_rows(block.keys(dqkv), block.warp_first, dk, shared.own(0) + block.warp_row);
    store_rows(block.values(dqkv), block.warp_first, dv, shared.own(1) + block.warp_row);
}

}  // namespace llmc::flash
