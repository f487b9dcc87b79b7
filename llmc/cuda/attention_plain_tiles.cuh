// The operations on tiles that our plain attention kernels are written in.
//
// A block owns kOwnRows rows (queries, or keys) and streams the other side past them, a tile at a time.
// Its threads form groups of 16 lanes. A group owns four rows; its lanes share out the columns.
#pragma once
#include "llmc/cuda/kernel.cuh"

namespace llmc {

constexpr int kOwnRows = 32, kRowsPerGroup = 4, kGroupLanes = 16;
constexpr int kTileThreads = kOwnRows / kRowsPerGroup * kGroupLanes;

__device__ __forceinline__ int own_row(int i) { return thread_in_block() / kGroupLanes * kRowsPerGroup + i; }
__device__ __forceinline__ int group_lane() { return thread_in_block() % kGroupLanes; }

// In shared memory. Four spare floats a row spread a column over the memory banks.
template <int Rows, int Width>
struct alignas(16) Tile {
    float at[Rows][Width + 4];

    __device__ __forceinline__ float4 four(int row, int column) const {
        return *reinterpret_cast<const float4*>(&at[row][column]);
    }
};

// A thread's share of (own rows) x (streamed rows): streamed row j * 16 + lane.
template <int Streamed>
struct Scores {
    static constexpr int kColumns = Streamed / kGroupLanes;
    float at[kRowsPerGroup][kColumns];

    static __device__ __forceinline__ int column(int j) { return j * kGroupLanes + group_lane(); }
};

// A thread's share of (own rows) x (head size): a pair of neighbours in every 32 columns.
template <int Width>
struct Rows {
    static constexpr int kPairs = Width / (2 * kGroupLanes);
    float2 at[kRowsPerGroup][kPairs];

    static __device__ __forceinline__ int column(int j) { return 2 * (j * kGroupLanes + group_lane()); }
};

// One head of one sequence in global memory: T rows of D values.
template <class T>
struct HeadMatrix {
    T* data;
    int64_t stride;
    int rows, width;

    __device__ __forceinline__ T* at(int row, int column) const { return data + row * stride + column; }
};

// The whole block loads; what lies outside the matrix reads as 0.
template <int Count, int Width>
__device__ __forceinline__ void load_tile(Tile<Count, Width>& tile, HeadMatrix<const floatX> from, int first_row) {
    for (int index = thread_in_block() * kPack; index < Count * Width; index += kTileThreads * kPack) {
        const int row = index / Width, column = index % Width;
        const bool inside = first_row + row < from.rows && column < from.width;
        store(&tile.at[row][column], inside ? load(from.at(first_row + row, column)) : Pack{});
    }
}

// own streamed^T
template <int Streamed, int Width>
__device__ __forceinline__ Scores<Streamed> dot_rows(const Tile<kOwnRows, Width>& own,
                                                     const Tile<Streamed, Width>& streamed) {
    Scores<Streamed> scores{};
#pragma unroll 4
    for (int d = 0; d < Width; d += 4) {
        for (int j = 0; j < scores.kColumns; j++) {
            const float4 b = streamed.four(scores.column(j), d);
            for (int i = 0; i < kRowsPerGroup; i++) {
                const float4 a = own.four(own_row(i), d);
                scores.at[i][j] = scores.at[i][j] + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
            }
        }
    }
    return scores;
}

// sum += weights streamed. The lanes of a group pass the weights to each other through `exchange`.
template <int Streamed, int Width>
__device__ __forceinline__ void add_weighted_rows(Rows<Width>& sum, const Scores<Streamed>& weights,
                                                  const Tile<Streamed, Width>& streamed,
                                                  Tile<kOwnRows, Streamed>& exchange) {
    for (int i = 0; i < kRowsPerGroup; i++) {
        for (int j = 0; j < weights.kColumns; j++) exchange.at[own_row(i)][weights.column(j)] = weights.at[i][j];
    }
    __syncwarp();
#pragma unroll 2
    for (int k = 0; k < Streamed; k += 4) {
#pragma unroll
        for (int j = 0; j < sum.kPairs; j++) {
            float2 b[4];
            for (int r = 0; r < 4; r++) b[r] = *reinterpret_cast<const float2*>(&streamed.at[k + r][sum.column(j)]);
            for (int i = 0; i < kRowsPerGroup; i++) {
                const float4 w = exchange.four(own_row(i), k);
                float2& s = sum.at[i][j];
                s.x = s.x + w.x * b[0].x + w.y * b[1].x + w.z * b[2].x + w.w * b[3].x;
                s.y = s.y + w.x * b[0].y + w.y * b[1].y + w.z * b[2].y + w.w * b[3].y;
            }
        }
    }
    __syncwarp();
}

template <int Width>
__device__ __forceinline__ void scale_row(Rows<Width>& rows, int i, float factor) {
    for (int j = 0; j < rows.kPairs; j++) rows.at[i][j] = {rows.at[i][j].x * factor, rows.at[i][j].y * factor};
}

template <int Width>
__device__ __forceinline__ void store_rows(HeadMatrix<floatX> to, int first_row, const Rows<Width>& rows) {
#pragma unroll
    for (int i = 0; i < kRowsPerGroup; i++) {
#pragma unroll
        for (int j = 0; j < rows.kPairs; j++) {
            if (first_row + own_row(i) >= to.rows || rows.column(j) >= to.width) continue;
            floatX* pair = to.at(first_row + own_row(i), rows.column(j));
            pair[0] = round_to<floatX>(rows.at[i][j].x);
            pair[1] = round_to<floatX>(rows.at[i][j].y);
        }
    }
}

}  // namespace llmc
