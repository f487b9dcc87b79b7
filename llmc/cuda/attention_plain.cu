// Causal attention without tensor cores, for FP32 and for any head size. It is tiled, with an online softmax, so scores
// never reach global memory. Its backward pass is two kernels, one for the queries and one for the keys and values:
// each result then has one writer, and needs no atomics. Tiles that lie outside the own rows' documents are skipped.
#include "llmc/cuda/attention_own.cuh"
#include "llmc/cuda/attention_plain_tiles.cuh"

namespace llmc {
namespace {

// The rows in a streamed tile. Wide heads take fewer, to stay within sm_75's 64 KiB of shared memory.
template <int Width>
constexpr int kStreamed = Width <= 96 ? 32 : 16;

template <int Width, int Owned>
struct SharedTiles {
    Tile<kOwnRows, Width> own[Owned];
    Tile<kStreamed<Width>, Width> streamed[2];
    Tile<kOwnRows, kStreamed<Width>> exchange;
};

enum Part { Q, K, V };

// The head and the rows that this block owns.
struct Block {
    int T, H, D, key_heads;
    int64_t head;  // b * H + h; a block that owns keys goes through the query heads that read them
    int first;
    float scale;
    const int32_t* positions;  // of the whole batch; null if each sequence is one document

    // Blocks with the most work start first: late queries, early keys.
    __device__ __forceinline__ Block(const AttentionShape& s, const int32_t* positions, bool owns_queries)
        : T(int(s.T)),
          H(int(s.H)),
          D(int(s.D)),
          key_heads(int(s.K)),
          head(0),
          first(0),
          scale(1 / sqrtf(float(s.D))),
          positions(positions) {
        const int64_t tiles = ceil_div(T, kOwnRows), tile = block_in_grid() % tiles;
        head = block_in_grid() / tiles * (owns_queries ? 1 : H / key_heads);
        first = int(owns_queries ? tiles - 1 - tile : tile) * kOwnRows;
    }

    template <class E>
    __device__ __forceinline__ HeadMatrix<E> in_qkv(E* qkv, Part part) const {
        const int h = int(head % H), column = part == Q ? h : H + (part == V ? key_heads : 0) + h / (H / key_heads);
        const int64_t width = int64_t{H + 2 * key_heads} * D;
        return {qkv + head / H * T * width + column * D, width, T, D};
    }

    template <class E>
    __device__ __forceinline__ HeadMatrix<E> in_y(E* y) const {
        const int64_t C = int64_t{H} * D;
        return {y + head / H * T * C + head % H * D, C, T, D};
    }

    // The first token of t's document.
    __device__ __forceinline__ int start(int t) const {
        return positions && t < T ? t - positions[head / H * T + t] : 0;
    }

    // For arrays that are laid out as lse is.
    __device__ __forceinline__ int64_t index(int t) const {
        return positions ? (head / H * T + t) * H + head % H : head * T + t;
    }
    __device__ __forceinline__ float read(const float* per_row, int t) const { return t < T ? per_row[index(t)] : 0; }
    __device__ __forceinline__ void write(float* per_row, int t, float value) const {
        if (t < T && group_lane() == 0) per_row[index(t)] = value;
    }
};

template <int Count, int Width>
__device__ __forceinline__ void stream_in(Tile<Count, Width> (&tiles)[2], HeadMatrix<const floatX> a,
                                          HeadMatrix<const floatX> b, int first_row) {
    __syncthreads();
    load_tile(tiles[0], a, first_row);
    load_tile(tiles[1], b, first_row);
    __syncthreads();
}

template <int Width>
__global__ void __launch_bounds__(kTileThreads)
    forward_kernel(floatX* y, float* lse, const floatX* qkv, AttentionShape shape, const int32_t* positions) {
    auto& tiles = shared_memory<SharedTiles<Width, 1>>();
    const Block block(shape, positions, true);
    load_tile(tiles.own[0], block.in_qkv(qkv, Q), block.first);

    Rows<Width> out{};
    float largest[kRowsPerGroup], sum[kRowsPerGroup] = {};
    for (float& value : largest) value = Max::kIdentity;
    for (int key = block.start(block.first); key < block.first + kOwnRows && key < block.T; key += kStreamed<Width>) {
        stream_in(tiles.streamed, block.in_qkv(qkv, K), block.in_qkv(qkv, V), key);
        auto p = dot_rows(tiles.own[0], tiles.streamed[0]);
#pragma unroll
        for (int i = 0; i < kRowsPerGroup; i++) {
            const float before = largest[i];
            const int query = block.first + own_row(i), start = block.start(query);
            for (int j = 0; j < p.kColumns; j++) {
                const bool visible = start <= key + p.column(j) && key + p.column(j) <= query;
                p.at[i][j] = visible ? p.at[i][j] * block.scale : -INFINITY;
                largest[i] = fmaxf(largest[i], p.at[i][j]);
            }
            largest[i] = warp_reduce<Max, kGroupLanes>(largest[i]);
            const float fade = __expf(before - largest[i]);
            scale_row(out, i, fade);
            sum[i] *= fade;
            for (int j = 0; j < p.kColumns; j++) sum[i] += p.at[i][j] = __expf(p.at[i][j] - largest[i]);
        }
        add_weighted_rows(out, p, tiles.streamed[1], tiles.exchange);
    }
#pragma unroll
    for (int i = 0; i < kRowsPerGroup; i++) {
        const float denominator = warp_reduce<Sum, kGroupLanes>(sum[i]);
        scale_row(out, i, 1 / denominator);
        block.write(lse, block.first + own_row(i), largest[i] + logf(denominator));
    }
    store_rows(block.in_y(y), block.first, out);
}

// With p = softmax(scores) and dp = dy v^T: dscores = p (dp - delta), where delta = dy . y for each query.
template <int Width>
__global__ void __launch_bounds__(kTileThreads)
    query_gradient_kernel(floatX* dqkv, float* deltas, const floatX* dy, const floatX* y, const float* lses,
                          const floatX* qkv, AttentionShape shape, const int32_t* positions) {
    auto& tiles = shared_memory<SharedTiles<Width, 2>>();
    const Block block(shape, positions, true);
    load_tile(tiles.own[0], block.in_qkv(qkv, Q), block.first);
    load_tile(tiles.own[1], block.in_y(dy), block.first);

    float lse[kRowsPerGroup], delta[kRowsPerGroup] = {};
#pragma unroll
    for (int i = 0; i < kRowsPerGroup; i++) {
        const int query = block.first + own_row(i), column = group_lane() * kPack;
        if (query < block.T && column < block.D) {
            const Pack a = load(block.in_y(dy).at(query, column)), b = load(block.in_y(y).at(query, column));
            for (int c = 0; c < kPack; c++) delta[i] += a[c] * b[c];
        }
        delta[i] = warp_reduce<Sum, kGroupLanes>(delta[i]);
        block.write(deltas, query, delta[i]);
        lse[i] = block.read(lses, query);
    }

    Rows<Width> dq{};
    for (int key = block.start(block.first); key < block.first + kOwnRows && key < block.T; key += kStreamed<Width>) {
        stream_in(tiles.streamed, block.in_qkv(qkv, K), block.in_qkv(qkv, V), key);
        const auto scores = dot_rows(tiles.own[0], tiles.streamed[0]);
        auto ds = dot_rows(tiles.own[1], tiles.streamed[1]);
        for (int i = 0; i < kRowsPerGroup; i++) {
            const int query = block.first + own_row(i), start = block.start(query);
            for (int j = 0; j < ds.kColumns; j++) {
                const bool visible = start <= key + ds.column(j) && key + ds.column(j) <= query;
                const float p = visible ? __expf(scores.at[i][j] * block.scale - lse[i]) : 0;
                ds.at[i][j] = p * (ds.at[i][j] - delta[i]) * block.scale;
            }
        }
        add_weighted_rows(dq, ds, tiles.streamed[0], tiles.exchange);
    }
    store_rows(block.in_qkv(dqkv, Q), block.first, dq);
}

template <int Width>
__global__ void __launch_bounds__(kTileThreads, Width <= 96 ? 3 : 2)
    key_value_gradient_kernel(floatX* dqkv, const float* deltas, const floatX* dy, const float* lses, const floatX* qkv,
                              AttentionShape shape, const int32_t* positions) {
    auto& tiles = shared_memory<SharedTiles<Width, 2>>();
    Block block(shape, positions, false);
    load_tile(tiles.own[0], block.in_qkv(qkv, K), block.first);
    load_tile(tiles.own[1], block.in_qkv(qkv, V), block.first);

    Rows<Width> dk{}, dv{};
    for (int first_query = block.first;; first_query += kStreamed<Width>) {
        if (first_query >= block.T || block.start(first_query) >= block.first + kOwnRows) {
            if ((block.head + 1) % (block.H / block.key_heads) == 0) break;
            block.head++;
            first_query = block.first;
        }
        stream_in(tiles.streamed, block.in_qkv(qkv, Q), block.in_y(dy), first_query);
        auto p = dot_rows(tiles.own[0], tiles.streamed[0]);
        auto ds = dot_rows(tiles.own[1], tiles.streamed[1]);
#pragma unroll
        for (int j = 0; j < p.kColumns; j++) {
            const int query = first_query + p.column(j), start = block.start(query);
            const float lse = block.read(lses, query), delta = block.read(deltas, query);
            for (int i = 0; i < kRowsPerGroup; i++) {
                const int key = block.first + own_row(i);
                const bool visible = start <= key && key <= query && query < block.T;
                p.at[i][j] = visible ? __expf(p.at[i][j] * block.scale - lse) : 0;
                ds.at[i][j] = p.at[i][j] * (ds.at[i][j] - delta) * block.scale;
            }
        }
        add_weighted_rows(dv, p, tiles.streamed[1], tiles.exchange);
        add_weighted_rows(dk, ds, tiles.streamed[0], tiles.exchange);
    }
    store_rows(block.in_qkv(dqkv, K), block.first, dk);
    store_rows(block.in_qkv(dqkv, V), block.first, dv);
}

// Calls run(the head size rounded up to 32, as a constant).
template <class Run>
void with_width(int64_t D, Run run) {
    if (D <= 32) return run(std::integral_constant<int, 32>());
    if (D <= 64) return run(std::integral_constant<int, 64>());
    if (D <= 96) return run(std::integral_constant<int, 96>());
    run(std::integral_constant<int, 128>());
}

Grid tile_grid(const AttentionShape& s, int64_t heads, size_t shared_bytes) {
    return {s.B * heads * ceil_div(s.T, kOwnRows), kTileThreads, shared_bytes};
}

}  // namespace

void plain_attention(const Ops::State& s, const AttentionActivations& a, const AttentionShape& shape) {
    with_width(shape.D, [&](auto width) {
        constexpr int kWidth = decltype(width)::value;
        launch(s.stream, forward_kernel<kWidth>, tile_grid(shape, shape.H, sizeof(SharedTiles<kWidth, 1>)), a.y.data,
               a.lse.data, a.qkv.data, shape, a.documents.positions);
    });
}

void plain_attention_backward(const Ops::State& s, Out<2> dqkv, In<2> dy, const AttentionActivations& a,
                              const AttentionShape& shape) {
    with_width(shape.D, [&](auto width) {
        constexpr int kWidth = decltype(width)::value;
        const auto grid = [&](int64_t heads) { return tile_grid(shape, heads, sizeof(SharedTiles<kWidth, 2>)); };
        auto* deltas = s.scratch<float>();
        launch(s.stream, query_gradient_kernel<kWidth>, grid(shape.H), dqkv.data, deltas, dy.data, a.y.data, a.lse.data,
               a.qkv.data, shape, a.documents.positions);
        launch(s.stream, key_value_gradient_kernel<kWidth>, grid(shape.K), dqkv.data, deltas, dy.data, a.lse.data,
               a.qkv.data, shape, a.documents.positions);
    });
}

}  // namespace llmc
