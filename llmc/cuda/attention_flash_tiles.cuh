// The operations on tiles that our attention on tensor cores is written in.
//
// A block owns some rows (queries, or keys) and streams the other side past them, copying one tile to shared memory
// while it works on the one before. Each warp owns one or two slabs of 16 rows, and keeps their sums in registers.
#pragma once
#include "llmc/cuda/kernel.cuh"
#include "llmc/cuda/tensor_cores.cuh"

namespace llmc::flash {

constexpr int kSlab = 16;

// A tile has `Streamed` rows, of which a warp takes `Step` at a time. With `Keeps`, the own rows stay in registers.
template <int HeadSize, int Warps, int Slabs, int Streamed, int Step, bool Keeps, int BlocksAtOnce>
struct Tiling {
    static constexpr int kD = HeadSize, kThreads = Warps * kWarp, kBlocksAtOnce = BlocksAtOnce;
    static constexpr int kSlabs = Slabs, kWarpRows = Slabs * kSlab, kBlockRows = Warps * kWarpRows;
    static constexpr int kStreamed = Streamed, kStep = Step;
    static constexpr bool kKeeps = Keeps;
    static constexpr int kLaneRows = 2 * Slabs;  // the rows of which a lane holds a part
};

__device__ __forceinline__ int lane() { return int(threadIdx.x % kWarp); }
__device__ __forceinline__ int lane_row(int i) { return 8 * i + lane() / 4; }
__device__ __forceinline__ int lane_column(int j) { return j / 2 * 8 + lane() % 4 * 2 + j % 2; }

// Keeps the compiler from taking a sum apart. It would hold each term in a register, and add them up in the loop.
template <class T>
__device__ __forceinline__ T whole(T value) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_pointer_v<T>) {
        asm("" : "+l"(value));
        __builtin_assume(__isGlobal(value));
    } else {
        asm("" : "+r"(value));
    }
#endif
    return value;
}

// In shared memory. A row is an odd number of 16 bytes long, so any eight neighbours start in different banks. Unlike a
// swizzle, this suits every head size, and leaves each address a constant away from the lane's first.
template <int D>
struct alignas(16) Row {
    bf16 at[D + kPack];
};

// The rows as one lane sees them, whose element (0, 0) is their (row, column).
template <int D>
__device__ __forceinline__ Row<D>* shifted(Row<D>* rows, int row, int column) {
    const int bytes = whole(row * int{sizeof(Row<D>)} + column * int{sizeof(bf16)});
    return reinterpret_cast<Row<D>*>(reinterpret_cast<char*>(rows) + bytes);
}

// `Owned` matrices of own rows, and two stages of two streamed tiles. Own rows that move on to registers only pass
// through, where the second stage will be.
template <class P, int Owned>
struct Shared {
    static constexpr int kStage = 2 * P::kStreamed, kFirstOwn = P::kKeeps ? kStage : 2 * kStage;
    Row<P::kD> rows[std::max(2 * kStage, kFirstOwn + Owned * P::kBlockRows)];
    float4 query_terms[2][P::kStreamed / 2];

    __device__ __forceinline__ auto* streamed(int stage, int i) { return rows + stage * kStage + i * P::kStreamed; }
    __device__ __forceinline__ auto* own(int i) { return rows + kFirstOwn + i * P::kBlockRows; }
};

// One head of one sequence in global memory.
template <class T>
struct Head {
    T* data;
    uint32_t row_bytes;
    int rows;

    // In this form, an address is one instruction.
    __device__ __forceinline__ T* row(int t) const {
        using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
        return reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) + uint64_t{uint32_t(t)} * row_bytes);
    }
};

// Shares out the packs of a tile among `Threads`, eight to a row. Calls move(row, the pack in the tile, the pack in the
// head's row first + row). The last row stands in for those past it. With `later`, the head is so many further on.
template <int Threads, int Count, int D, class T, class Move>
__device__ __forceinline__ void for_each_pack_of(Row<D>* tile, Head<T> head, int later, int first, Move move) {
    constexpr int kLanes = 8, kRowsAtOnce = Threads / kLanes;
    static_assert(Count % kRowsAtOnce == 0);
    const int row = int(threadIdx.x % Threads / kLanes), column = int(threadIdx.x % kLanes) * kPack;
    head.data = whole(whole(head.data + column) + later * D);
    tile = shifted(tile, row, column);
#pragma unroll
    for (int r = 0; r < Count; r += kRowsAtOnce) {
        T* in_head = head.row(min(first + row + r, head.rows - 1));
#pragma unroll
        for (int c = 0; c < D; c += kLanes * kPack) {
            if (c + kLanes * kPack <= D || c + column < D) move(row + r, &tile[r].at[c], in_head + c);
        }
    }
}

// The whole block copies.
template <class P, int Count>
__device__ __forceinline__ void start_tile(Row<P::kD>* tile, Head<const bf16> from, int later, int first) {
    for_each_pack_of<P::kThreads, Count>(
        tile, from, later, first, [](int /*row*/, bf16* to, const bf16* pack) { start_copy<sizeof(uint4)>(to, pack); });
}

// A lane's share of (the warp's rows) x Columns: element (i, j) lies in lane_row(i) and lane_column(j).
template <class P, int Columns>
struct Sums {
    static constexpr int kLaneColumns = Columns / 4;
    float blocks[P::kSlabs][Columns / 8][4];

    __device__ __forceinline__ float& operator()(int i, int j) { return blocks[i / 2][j / 2][i % 2 * 2 + j % 2]; }

    // Calls visit(element, i, j).
    template <class Visit>
    __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
        for (int j = 0; j < kLaneColumns; j++) {
#pragma unroll
            for (int i = 0; i < P::kLaneRows; i++) visit((*this)(i, j), i, j);
        }
    }

    // Sixteen columns of a slab, rounded. A product's result lies in the lanes just as its left operand must.
    __device__ __forceinline__ Fragment rounded(int slab, int column) const {
        const float *left = blocks[slab][column / 8], *right = blocks[slab][column / 8 + 1];
        return {{two_bf16(left[0], left[1]), two_bf16(left[2], left[3]), two_bf16(right[0], right[1]),
                 two_bf16(right[2], right[3])}};
    }
};

template <class P>
using Scores = Sums<P, P::kStep>;

// A warp's own rows, as the left operand of products.
template <class P>
class OwnRows {
public:
    __device__ __forceinline__ explicit OwnRows(Row<P::kD>* rows) : rows_(shifted(rows, lane() % 16, lane() / 16 * 8)) {
        if constexpr (P::kKeeps) {
#pragma unroll
            for (int slab = 0; slab < P::kSlabs; slab++) {
#pragma unroll
                for (int d = 0; d < P::kD; d += 16) kept_[slab][d / 16] = read(slab, d);
            }
        }
    }

    __device__ __forceinline__ Fragment at(int slab, int d) const {
        return P::kKeeps ? kept_[slab][d / 16] : read(slab, d);
    }

private:
    __device__ __forceinline__ Fragment read(int slab, int d) const {
        return load_blocks<false>(&rows_[slab * kSlab].at[d]);
    }

    const Row<P::kD>* rows_;
    Fragment kept_[P::kSlabs][P::kD / 16] = {};
};

// scores += own streamed^T
template <class P>
__device__ __forceinline__ void add_dot_rows(Scores<P>& scores, const OwnRows<P>& own, Row<P::kD>* streamed) {
    streamed = shifted(streamed, lane() / 16 * 8 + lane() % 8, lane() & 8);
#pragma unroll
    for (int d = 0; d < P::kD; d += 16) {
        Fragment a[P::kSlabs];
#pragma unroll
        for (int slab = 0; slab < P::kSlabs; slab++) a[slab] = own.at(slab, d);
#pragma unroll
        for (int n = 0; n < P::kStep; n += 16) {
            const Fragment b = load_blocks<false>(&streamed[n].at[d]);
#pragma unroll
            for (int slab = 0; slab < P::kSlabs; slab++) {
                multiply_add(scores.blocks[slab][n / 8], a[slab], b.words[0], b.words[1]);
                multiply_add(scores.blocks[slab][n / 8 + 1], a[slab], b.words[2], b.words[3]);
            }
        }
    }
}

// sum += weights streamed
template <class P>
__device__ __forceinline__ void add_weighted_rows(Sums<P, P::kD>& sum, const Scores<P>& weights, Row<P::kD>* streamed) {
    streamed = shifted(streamed, lane() % 16, lane() / 16 * 8);
#pragma unroll
    for (int n = 0; n < P::kStep; n += 16) {
        Fragment a[P::kSlabs];
#pragma unroll
        for (int slab = 0; slab < P::kSlabs; slab++) a[slab] = weights.rounded(slab, n);
#pragma unroll
        for (int d = 0; d < P::kD; d += 16) {
            const Fragment b = load_blocks<true>(&streamed[n].at[d]);
#pragma unroll
            for (int slab = 0; slab < P::kSlabs; slab++) {
                multiply_add(sum.blocks[slab][d / 8], a[slab], b.words[0], b.words[1]);
                multiply_add(sum.blocks[slab][d / 8 + 1], a[slab], b.words[2], b.words[3]);
            }
        }
    }
}

// A warp writes its rows. They pass through shared memory, so that global memory gets 16 bytes from each lane.
template <class P>
__device__ __forceinline__ void store_rows(Head<bf16> to, int first, Sums<P, P::kD>& sums, Row<P::kD>* through) {
#pragma unroll
    for (int i = 0; i < P::kLaneRows; i++) {
#pragma unroll
        for (int j = 0; j < sums.kLaneColumns; j += 2) {
            *reinterpret_cast<uint32_t*>(&through[lane_row(i)].at[lane_column(j)]) =
                two_bf16(sums(i, j), sums(i, j + 1));
        }
    }
    __syncwarp();
    for_each_pack_of<kWarp, P::kWarpRows>(through, to, 0, first, [&](int row, const bf16* pack, bf16* place) {
        const uint4 words = fetch(pack).words[0];
        if (first + row < to.rows) store_words(place, words);
    });
}

}  // namespace llmc::flash
