// Takes the place of llmc/cuda/hopper/instructions.cuh, which says what each function does.
#pragma once
#include <cuda_runtime.h>

#include "llmc/base/tensor.h"

struct CUtensorMap {
    llmc::Tensor<const llmc::bf16, 2> matrix;
};

namespace llmc {

CUtensorMap map_boxes(Tensor<const bf16, 2> matrix);
std::byte* block_memory();
uint32_t shared_address(const void* memory);

void init_barrier(uint32_t barrier, int arrivals);
void arrive(uint32_t barrier);
void arrive_in(int block, uint32_t barrier);
void arrive_and_expect(uint32_t barrier, int bytes);
void wait_for_phase(uint32_t barrier, uint32_t parity);
inline void sync_cluster() { __syncthreads(); }

void copy_box(uint32_t to, const CUtensorMap& map, int row, int column, uint32_t barrier);
void copy_box_to_both(uint32_t to, const CUtensorMap& map, int row, int column, uint32_t barrier);
inline void prefetch(const void* /*memory*/) {}
void store_matrices(uint32_t row, uint4 words);

struct WarpgroupProduct {
    float* d;
    uint64_t a, b;
    bool turned_a, turned_b, adds;
};
void queue_product(const WarpgroupProduct& product);

inline void begin_products() {}
template <bool TurnedA, bool TurnedB>
void start_product(float (&d)[96], uint64_t a, uint64_t b, bool adds) {
    queue_product({d, a, b, TurnedA, TurnedB, adds});
}
void finish_products(float (&d)[96]);

}  // namespace llmc
