// Products with epilogues that cuBLASLt lacks, or runs slowly. Only Hopper has them, and only in BF16. Each rounds its
// product to BF16 before the epilogue, as a separate kernel would find it.
#pragma once
#include <cuda_runtime.h>

#include "llmc/ops.h"

namespace llmc {

// The FP32 build links none of this.
constexpr bool kHasFusedProducts = kPrecision == DType::BF16;

struct FusedLaunch {
    cudaStream_t stream;
    int multiprocessors, tiling;
};

constexpr int64_t kFewestTileRows = 128;

// How many tilings there are for the tuner to choose from, which may be none, for a result with this many rows.
inline int fused_tilings(const cudaDeviceProp& gpu, int64_t rows) {
    return kHasFusedProducts && gpu.major == 9 && rows >= kFewestTileRows && rows % 16 == 0 ? 2 : 0;
}

// pre = x w^T + bias and y = GELU(pre).
void fused_linear_gelu(const FusedLaunch& on, Out<2> y, Out<2> pre, In<2> x, const LinearWeights& w);

// dpre = (dy w) GELU'(pre). Leaves rows that add up to its column sums, at most one for each kFewestTileRows of its
// own, and returns how many.
int64_t fused_gelu_backward(const FusedLaunch& on, Out<2> dpre, float* partial_sums, In<2> dy, In<2> w, In<2> pre);

// y = exp(x w^T - the row's shift), and 0 from column V on. Each kFusedSumColumns of its columns, which must divide
// them, leave one row of `partial_sums`, with a sum for each row of y.
constexpr int64_t kFusedSumColumns = 64;
void fused_linear_exp(const FusedLaunch& on, Out<2> y, float* partial_sums, In<2> x, In<2> w, const float* shifts,
                      int64_t V);

// dw += dy^T x, for a BF16 sum that has begun.
void fused_weight_gradient(const FusedLaunch& on, const Grad<2>& dw, In<2> dy, In<2> x);

}  // namespace llmc
