// Hopper's barriers, tensor copies and warpgroup products, as the PTX manual defines them. A copy lands as early as it
// may, and a product reads its operands as late as it may, so a stage that is refilled too soon gives a wrong result.
#include <hopper_instructions.h>

#include <map>
#include <vector>

#include "dev/test/emulator/emulator.h"

namespace llmc {
namespace {

using emulator::kClusterBlocks;
using emulator::kWarp;
using emulator::misuse;

constexpr int kSide = 64, kSummed = 16, kColumns = 192;

struct Barrier {
    int arrivals, missing, bytes = 0;
    uint32_t phases = 0;

    void add(int arrived, int expected_bytes) {
        missing -= arrived, bytes += expected_bytes;
        if (missing < 0) misuse("more arrivals than a barrier counts");
        if (missing == 0 && bytes == 0) phases++, missing = arrivals;
    }
};

struct Block {
    std::vector<std::byte> memory;
    std::map<uint32_t, Barrier> barriers;
    std::vector<WarpgroupProduct> started[emulator::kMostThreads];
    uint32_t matrix_rows[emulator::kMostThreads];

    std::byte* at(uint32_t address, size_t bytes) {
        if (address + bytes > memory.size()) misuse("bytes outside the block's shared memory");
        return &memory[address];
    }

    // The 128-byte swizzle adds bits 7 to 9 of an address to bits 4 to 6, without carry.
    bf16& swizzled(uint32_t address) { return *reinterpret_cast<bf16*>(at(address ^ (address >> 3 & 0x70), 2)); }

    void receive(uint32_t to, Tensor<const bf16, 2> matrix, int64_t row, int64_t column, uint32_t barrier) {
        if (to % 1024 != 0) misuse("a swizzled box that does not start on 1,024 bytes");
        for (int i = 0; i < kSide * kSide; i++) {
            const int64_t r = row + i / kSide, c = column + i % kSide;
            const bool inside = r < matrix.shape[0] && c < matrix.shape[1];
            swizzled(to + 2 * i) = inside ? matrix.data[r * matrix.shape[1] + c] : bf16{0};
        }
        barriers.at(barrier).add(0, -2 * kSide * kSide);
    }

    // Element k of row `row` of the operand that a descriptor names.
    float element(uint64_t descriptor, bool turned, int row, int k) {
        const auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3fff) * 16; };
        const uint32_t start = field(0), leading = field(16), stride = field(32);
        if (descriptor >> 62 != 1) misuse("a descriptor without the 128-byte swizzle");
        return to_float(swizzled(turned ? start + row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                                        : start + row / 8 * stride + row % 8 * 128 + k * 2));
    }
};

Block blocks[kClusterBlocks];
Block& own() { return blocks[blockIdx.x % kClusterBlocks]; }

// For the whole warp of the running thread, which is its first.
void run_product(size_t index) {
    const WarpgroupProduct& p = own().started[threadIdx.x][index];
    float b[kSummed][kColumns];
    for (int i = 0; i < kSummed * kColumns; i++)
        b[i % kSummed][i / kSummed] = own().element(p.b, p.turned_b, i / kSummed, i % kSummed);
    for (int row = 0; row < 16; row++) {
        float sums[kColumns] = {};
        for (int k = 0; k < kSummed; k++) {
            const float a = own().element(p.a, p.turned_a, int(threadIdx.x) / kWarp % 4 * 16 + row, k);
            for (int column = 0; column < kColumns; column++) sums[column] += a * b[k][column];
        }
        for (int column = 0; column < kColumns; column++) {
            float* d = own().started[threadIdx.x + row % 8 * 4 + column % 8 / 2].at(index).d;
            float& sum = d[column / 8 * 4 + row / 8 * 2 + column % 2];
            sum = sums[column] + (p.adds ? sum : 0);
        }
    }
}

}  // namespace

CUtensorMap map_boxes(Tensor<const bf16, 2> matrix) {
    emulator::require_device_memory(matrix.data, matrix.bytes());
    if ((reinterpret_cast<uintptr_t>(matrix.data) | 2 * matrix.shape[1]) % 16 != 0) misuse("a misaligned tensor map");
    return {matrix};
}

std::byte* block_memory() { return own().memory.data(); }
uint32_t shared_address(const void* memory) { return uint32_t(static_cast<const std::byte*>(memory) - block_memory()); }

void init_barrier(uint32_t barrier, int arrivals) { own().barriers[barrier] = {arrivals, arrivals}; }
void arrive(uint32_t barrier) { own().barriers.at(barrier).add(1, 0); }
void arrive_in(int block, uint32_t barrier) { blocks[block].barriers.at(barrier).add(1, 0); }
void arrive_and_expect(uint32_t barrier, int bytes) { own().barriers.at(barrier).add(1, bytes); }

void wait_for_phase(uint32_t barrier, uint32_t parity) {
    emulator::wait_until([waited = &own().barriers.at(barrier), parity] { return waited->phases % 2 != parity; });
}

void copy_box(uint32_t to, const CUtensorMap& map, int row, int column, uint32_t barrier) {
    own().receive(to, map.matrix, row, column, barrier);
}

void copy_box_to_both(uint32_t to, const CUtensorMap& map, int row, int column, uint32_t barrier) {
    for (Block& block : blocks) block.receive(to, map.matrix, row, column, barrier);
}

void store_matrices(uint32_t row, uint4 words) {
    const unsigned lane = threadIdx.x % kWarp, values[] = {words.x, words.y, words.z, words.w};
    own().matrix_rows[threadIdx.x] = row;
    __syncwarp();
    for (unsigned matrix = 0; matrix < 4; matrix++) {
        const uint32_t address = own().matrix_rows[threadIdx.x - lane + 8 * matrix + lane / 4] + lane % 4 * 4;
        memcpy(own().at(address, 4), &values[matrix], 4);
    }
    __syncwarp();
}

void queue_product(const WarpgroupProduct& product) { own().started[threadIdx.x].push_back(product); }

void finish_products(float (&/*d*/)[96]) {
    __syncwarp();
    for (size_t i = 0; threadIdx.x % kWarp == 0 && i < own().started[threadIdx.x].size(); i++) run_product(i);
    __syncwarp();
    own().started[threadIdx.x].clear();
}

}  // namespace llmc

void emulator::begin_cluster(size_t shared_bytes) {
    for (llmc::Block& block : llmc::blocks) block.memory.assign(shared_bytes, std::byte{0xff}), block.barriers.clear();
}
