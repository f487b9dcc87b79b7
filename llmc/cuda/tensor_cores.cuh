// The instructions of sm_80 and later that feed and run the tensor cores. dev/test/emulator has a model of each.
//
// A warp holds a matrix as 8 x 8 blocks. Of each block, lane l has row l / 4, columns 2 (l % 4) and the next: one word
// of two BF16 values, or two floats. A 16 x 16 matrix is four blocks: upper left, lower left, upper right, lower right.
#pragma once
#include <cuda_runtime.h>

#include <cstdint>

namespace llmc {

struct Fragment {
    uint32_t words[4];
};

// The BF16 build refuses older cards when it starts, but may be compiled for them.
#if !defined(__CUDA_ARCH__)
#elif __CUDA_ARCH__ >= 800
#define LLMC_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define LLMC_SM80_ASM(...) __trap()
#endif

// sum (16 x 8) += a (16 x 16) b^T, where b (8 x 16) is a left and a right block.
__device__ __forceinline__ void multiply_add(float (&sum)[4], const Fragment& a, uint32_t b_left, uint32_t b_right) {
#ifdef __CUDA_ARCH__
    LLMC_SM80_ASM(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b_left), "r"(b_right));
#elif !defined(__CUDACC__)
    emulator::mma_m16n8k16(sum, a.words, {b_left, b_right});
#endif
}

// Reads four blocks from shared memory. Lane l gives the address of row l % 8 of block l / 8.
template <bool TransposesEach>
__device__ __forceinline__ Fragment load_blocks(const void* row) {
    Fragment f{};
#ifdef __CUDA_ARCH__
    const auto address = uint32_t(__cvta_generic_to_shared(row));
    if constexpr (TransposesEach) {
        LLMC_SM80_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                      : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
                      : "r"(address)
                      : "memory");
    } else {
        LLMC_SM80_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                      : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
                      : "r"(address)
                      : "memory");
    }
#elif !defined(__CUDACC__)
    emulator::ldmatrix_x4(f.words, row, TransposesEach);
#endif
    return f;
}

// Starts a copy of 8 or 16 bytes from global to shared memory. Only the wider one can pass the L1 cache by.
template <int Bytes>
__device__ __forceinline__ void start_copy(void* to, const void* from) {
#ifdef __CUDA_ARCH__
    const auto address = uint32_t(__cvta_generic_to_shared(to));
    if constexpr (Bytes == 16) {
        LLMC_SM80_ASM("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
    } else {
        LLMC_SM80_ASM("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(Bytes) : "memory");
    }
#elif !defined(__CUDACC__)
    emulator::cp_async(to, from, Bytes);
#endif
}

// Waits for the copies of every thread in the block.
__device__ __forceinline__ void finish_copies() {
#ifdef __CUDA_ARCH__
    LLMC_SM80_ASM("cp.async.wait_all;" ::: "memory");
#elif !defined(__CUDACC__)
    emulator::cp_async_wait_all();
#endif
    __syncthreads();
}

}  // namespace llmc
