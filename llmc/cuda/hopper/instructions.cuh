// Hopper's own instructions, one to a function: the copy engine (TMA), its barriers, and products by warpgroups of four
// warps (wgmma). Shared memory is named by 32-bit addresses. dev/test/emulator has a model of each function.
#pragma once
#include <cuda.h>
#include <dlfcn.h>

#include "llmc/cuda/hopper/boxes.cuh"

namespace llmc {

inline CUtensorMap map_boxes(Tensor<const bf16, 2> matrix) {
    static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
    const cuuint64_t sizes[] = {cuuint64_t(matrix.shape[1]), cuuint64_t(matrix.shape[0])}, stride = 2 * sizes[0];
    const cuuint32_t box[] = {kBox, kBox}, steps[] = {1, 1};
    CUtensorMap map;
    const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<bf16*>(matrix.data), sizes,
                                   &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
        fail("CUDA failed to map a matrix of {} x {}: error {}", sizes[1], sizes[0], int(status));
    return map;
}

__device__ __forceinline__ std::byte* block_memory() { return &shared_memory<std::byte>(); }

__device__ __forceinline__ uint32_t shared_address(const void* memory) {
    return uint32_t(__cvta_generic_to_shared(memory));
}

// ---- A barrier's phase ends when all its arrivals, and all the bytes that it was told to expect, have come.

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// At the same barrier of the cluster's block `block`.
__device__ __forceinline__ void arrive_in(int block, uint32_t barrier) {
    asm volatile(
        "{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(
            barrier),
        "r"(block)
        : "memory");
}

__device__ __forceinline__ void arrive_and_expect(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Until the phase with this parity has ended. A new barrier counts as having ended an odd one.
__device__ __forceinline__ void wait_for_phase(uint32_t barrier, uint32_t parity) {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

__device__ __forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// ---- Copies

__device__ __forceinline__ void copy_box(uint32_t to, const CUtensorMap& map, int row, int column, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier)
        : "memory");
}

// To the same place, and the same barrier, in both blocks of a cluster.
__device__ __forceinline__ void copy_box_to_both(uint32_t to, const CUtensorMap& map, int row, int column,
                                                 uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(uint16_t{3})
        : "memory");
}

__device__ __forceinline__ void prefetch(const void* memory) { asm volatile("prefetch.global.L2 [%0];" ::"l"(memory)); }

// Stores four 8 x 8 matrices, of which each lane has two neighbours. Lane i gives the address of the i-th of their
// rows.
__device__ __forceinline__ void store_matrices(uint32_t row, uint4 words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
}

// ---- Products

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// clang-format off
#define LLMC_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define LLMC_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define LLMC_16(i) LLMC_4(i), LLMC_4((i) + 4), LLMC_4((i) + 8), LLMC_4((i) + 12)

// d (64, 192) = a (64, 16) b^T, plus d if `adds`. An operand's boxes have the summed axis along their rows unless it is
// Turned. Warp w has rows 16 w + lane / 4 and that + 8, each with two neighbours of every eight columns.
template <bool TurnedA, bool TurnedB>
__device__ __forceinline__ void start_product(float (&d)[96], uint64_t a, uint64_t b, bool adds) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %98, 0; wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {"
                 LLMC_TEN() LLMC_TEN(1) LLMC_TEN(2) LLMC_TEN(3) LLMC_TEN(4) LLMC_TEN(5) LLMC_TEN(6) LLMC_TEN(7)
                 LLMC_TEN(8) "%90,%91,%92,%93,%94,%95}, %96, %97, p, 1, 1, %99, %100; }"
                 : LLMC_16(0), LLMC_16(16), LLMC_16(32), LLMC_16(48), LLMC_16(64), LLMC_16(80)
                 : "l"(a), "l"(b), "r"(int{adds}), "n"(int{TurnedA}), "n"(int{TurnedB}));
}
// clang-format on

// Waits for the products. The empty statements keep the compiler from reading d any earlier.
__device__ __forceinline__ void finish_products(float (&d)[96]) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (float& sum : d) asm volatile("" : "+f"(sum)::"memory");
}

}  // namespace llmc
