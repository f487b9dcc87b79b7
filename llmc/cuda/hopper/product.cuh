// A matrix product for Hopper whose result passes through an element-wise epilogue on its way to memory.
//
// A block stays on its multiprocessor and takes one tile after another. One thread feeds a ring of stages in shared
// memory. Two or three warpgroups multiply them, and leave the tile there in BF16. Three more warps run the epilogue on
// it while the next is multiplied, so the tensor cores do not wait for that. The two blocks of a cluster have tiles one
// above the other, and each fetches its share of the operand that both need.
#pragma once
#include <algorithm>

#include "llmc/cuda/fused_products.h"
#include "llmc/cuda/hopper/boxes.cuh"
#ifdef __CUDACC__
#include "llmc/cuda/hopper/instructions.cuh"
#else
#include <hopper_instructions.h>
#endif

namespace llmc {

constexpr int kGroupWarps = 4, kClusterBlocks = 2, kProductStep = 16;

// Three boxes are the most whose sums fit the registers of a block of 512 threads.
constexpr int kBoxesAcross = 3, kTileColumns = kBoxesAcross * kBox;

// result (M, N) = a b^T. a is (M, K) and b is (N, K), or the transpose of that if it is Turned.
struct Product {
    CUtensorMap a, b;
    int M, N, K;
};

// A block's shared memory. A warpgroup multiplies each of the tile's `Down` rows of boxes.
template <int Down>
struct ProductMemory {
    static constexpr int kDown = Down, kRows = Down * kBox, kStages = Down == 3 ? 3 : 4;
    static constexpr int kMultiplyingWarps = Down * kGroupWarps, kThreads = (kMultiplyingWarps + kGroupWarps) * kWarp;

    struct Stage {
        std::byte a[Down][kBoxBytes], b[kBoxesAcross][kBoxBytes];
    } stages[kStages];
    uint4 tile[kBoxesAcross][kRows][kBoxPacks];
    uint64_t filled[kStages], emptied[kStages], tile_filled, tile_emptied;  // barriers
};

// Calls use(first row, first column) for this block's tiles. They go down a band before they go across it, so those
// that are under way together form about a square, and share their operands in the L2 cache.
template <int Rows, class Use>
__device__ __forceinline__ void for_each_tile(const Product& p, Use use) {
    constexpr int kBand = 6;
    const int down = int(ceil_div(p.M, int64_t{kClusterBlocks} * Rows)), across = int(ceil_div(p.N, kTileColumns));
    const int block = int(block_in_grid());
#pragma unroll 1
    for (int i = block / kClusterBlocks; i < down * across; i += int(blocks_in_grid()) / kClusterBlocks) {
        const int top = i / (kBand * across) * kBand, within = i - top * across, height = min(down - top, kBand);
        use(((top + within % height) * kClusterBlocks + block % kClusterBlocks) * Rows, within / height * kTileColumns);
    }
}

// A place in a ring, and the parity of the lap.
template <int Stages>
struct RingPlace {
    uint32_t stage = 0, lap = 0;

    __device__ __forceinline__ void advance() {
        if (++stage == Stages) stage = 0, lap ^= 1;
    }
};

template <bool TurnedA, bool TurnedB, class Memory>
__device__ __forceinline__ void feed_stages(Memory& memory, const Product& p) {
    RingPlace<Memory::kStages> at;
    for_each_tile<Memory::kRows>(p, [&](int row, int column) {
#pragma unroll 1
        for (int k = 0; k < p.K; k += kBox, at.advance()) {
            auto& stage = memory.stages[at.stage];
            const uint32_t filled = shared_address(&memory.filled[at.stage]);
            wait_for_phase(shared_address(&memory.emptied[at.stage]), at.lap ^ 1);
            arrive_and_expect(filled, sizeof stage);
            for (int i = 0, m = row; i < Memory::kDown; i++, m += kBox)
                copy_box(shared_address(stage.a[i]), p.a, TurnedA ? k : m, TurnedA ? m : k, filled);
            for (int i = 0, n = column; i < kBoxesAcross; i++, n += kBox) {
                if (i % kClusterBlocks != block_in_grid() % kClusterBlocks) continue;
                copy_box_to_both(shared_address(stage.b[i]), p.b, TurnedB ? k : n, TurnedB ? n : k, filled);
            }
        }
    });
}

// While one warpgroup waits for its products, another's run.
template <bool TurnedA, bool TurnedB, class Memory>
__device__ __forceinline__ void multiply_stages(Memory& memory, const Product& p, int warp) {
    const int lane = thread_in_block() % kWarp;
    const auto step = [](bool turned) -> uint64_t { return kProductStep * (turned ? kBoxRowBytes : 2) / 16; };
    RingPlace<Memory::kStages> at;
    RingPlace<1> tile;
    float sums[kTileColumns / 2] = {};
    for_each_tile<Memory::kRows>(p, [&](int /*row*/, int /*column*/) {
#pragma unroll 1
        for (int k = 0; k < p.K; k += kBox, at.advance()) {
            const uint64_t a = describe_boxes(shared_address(memory.stages[at.stage].a[warp / kGroupWarps]));
            const uint64_t b = describe_boxes(shared_address(memory.stages[at.stage].b));
            wait_for_phase(shared_address(&memory.filled[at.stage]), at.lap);
            begin_products();
#pragma unroll
            for (int i = 0; i < kBox / kProductStep; i++)
                start_product<TurnedA, TurnedB>(sums, a + i * step(TurnedA), b + i * step(TurnedB), k + i > 0);
            finish_products(sums);
            if (lane < kClusterBlocks) arrive_in(lane, shared_address(&memory.emptied[at.stage]));
        }
        wait_for_phase(shared_address(&memory.tile_emptied), tile.lap ^ 1);
        tile.advance();
#pragma unroll
        for (int i = 0; i < kTileColumns / 16; i++) {
            const auto two = [&](int j) { return two_bf16(sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1]); };
            auto& row = memory.tile[i / 4][warp * 16 + lane % 16];
            store_matrices(shared_address(&row[(i % 4 * 2 + lane / 16) ^ lane % 8]), {two(0), two(1), two(2), two(3)});
        }
        __syncwarp();
        if (lane == 0) arrive(shared_address(&memory.tile_filled));
    });
}

// Of a pack in the result.
struct Place {
    int row, column;
    int64_t offset;
};

// An epilogue hides those of these that it needs, and adds apply(kept, place, the product's pack, fetched).
struct Epilogue {
    // What a lane keeps for its pack of columns, over the rows of one tile.
    __device__ __forceinline__ Pack begin(int /*column*/) const { return {}; }
    __device__ __forceinline__ void end(const Pack& /*kept*/, int /*tile_row*/, int /*column*/, bool /*real*/) const {}

    // What `apply` needs from memory: a hint while the tile is multiplied, and the load some rows ahead of its use.
    __device__ __forceinline__ void expect(Place /*place*/) const {}
    __device__ __forceinline__ bool read(Place /*place*/) const { return false; }
};

// A warp has one column of the tile's boxes, and a lane one pack of those in every fourth row.
template <class Memory, class E>
__device__ __forceinline__ void finish_tiles(Memory& memory, const Product& p, const E& e, int box) {
    constexpr int kRowStep = kWarp / kBoxPacks, kDepth = 4;
    const int lane = thread_in_block() % kWarp;
    RingPlace<1> tile;
    for_each_tile<Memory::kRows>(p, [&](int row, int first_column) {
        const int column = first_column + box * kBox + lane % kBoxPacks * kPack;
        const int rows = column < p.N ? min(p.M - row, Memory::kRows) : 0;
        const auto place = [&](int r) { return Place{row + r, column, int64_t{row + r} * p.N + column}; };
        decltype(e.read({})) next[kDepth] = {}, fetched[kDepth];
        const auto read_from = [&](int r) {
            for (int d = 0; d < kDepth && r < rows; d++) next[d] = e.read(place(r + d * kRowStep));
        };
        for (int r = lane; r < Memory::kRows; r += kWarp) {
            if (r < rows) e.expect(place(r));
        }
        read_from(lane / kBoxPacks);
        Pack kept = rows > 0 ? e.begin(column) : Pack{};
        wait_for_phase(shared_address(&memory.tile_filled), tile.lap);
        tile.advance();
#pragma unroll 1
        for (int first = lane / kBoxPacks; first < rows; first += kDepth * kRowStep) {
            Packed<bf16> sums[kDepth];
            for (int d = 0, r = first; d < kDepth; d++, r += kRowStep)
                sums[d] = {{memory.tile[box][r][lane % kBoxPacks ^ r % 8]}}, fetched[d] = next[d];
            read_from(first + kDepth * kRowStep);
#pragma unroll
            for (int d = 0; d < kDepth; d++) e.apply(kept, place(first + d * kRowStep), unpack(sums[d]), fetched[d]);
        }
        __syncwarp();
        if (lane == 0) arrive(shared_address(&memory.tile_emptied));
        e.end(kept, row / Memory::kRows, column, rows > 0);
    });
}

template <class Memory, bool TurnedA, bool TurnedB, class E>
__global__ void __launch_bounds__(Memory::kThreads, 1) product_kernel(const __grid_constant__ Product p, E epilogue) {
    std::byte* start = block_memory();
    auto& memory = *reinterpret_cast<Memory*>(start + (-shared_address(start) & (kSwizzleBytes - 1)));
    if (thread_in_block() == 0) {
        for (int i = 0; i < Memory::kStages; i++) {
            init_barrier(shared_address(&memory.filled[i]), 1);
            init_barrier(shared_address(&memory.emptied[i]), kClusterBlocks * Memory::kMultiplyingWarps);
        }
        init_barrier(shared_address(&memory.tile_filled), Memory::kMultiplyingWarps);
        init_barrier(shared_address(&memory.tile_emptied), kBoxesAcross);
    }
    sync_cluster();
    // The shuffle tells the compiler that a warp takes one branch.
    const int warp = __shfl_sync(0xffffffff, thread_in_block() / kWarp, 0);
    if (warp < Memory::kMultiplyingWarps) {
        multiply_stages<TurnedA, TurnedB>(memory, p, warp);
    } else if (warp < Memory::kMultiplyingWarps + kBoxesAcross) {
        finish_tiles(memory, p, epilogue, warp - Memory::kMultiplyingWarps);
    } else {
        if (thread_in_block() % kWarp == 0) feed_stages<TurnedA, TurnedB>(memory, p);
        __syncwarp();
    }
    sync_cluster();  // the other block may still arrive at this one's barriers
}

// Returns how many rows of tiles there are.
template <bool TurnedA, bool TurnedB, class E>
int64_t launch_product(const FusedLaunch& on, In<2> a, In<2> b, const E& epilogue) {
    const Product p{map_boxes(a), map_boxes(b), int(a.shape[TurnedA]), int(b.shape[TurnedB]), int(a.shape[!TurnedA])};
    const auto with = [&](auto down) {
        using Memory = ProductMemory<decltype(down)::value>;
        const int64_t rows = ceil_div(p.M, Memory::kRows);
        const int64_t clusters = std::min<int64_t>(ceil_div(rows, kClusterBlocks) * ceil_div(p.N, kTileColumns),
                                                   on.multiprocessors / kClusterBlocks);
        launch(on.stream, product_kernel<Memory, TurnedA, TurnedB, E>,
               {clusters * kClusterBlocks, Memory::kThreads, sizeof(Memory) + kSwizzleBytes, kClusterBlocks}, p,
               epilogue);
        return rows;
    };
    return on.tiling == 0 ? with(std::integral_constant<int, 3>()) : with(std::integral_constant<int, 2>());
}

}  // namespace llmc
