// The epilogues. This file is compiled for sm_90a alone, whichever GPUs the rest of a build is for.
#include "llmc/cuda/fused_products.h"

#include "llmc/cuda/hopper/product.cuh"

namespace llmc {
namespace {

struct Gelu : Epilogue {
    bf16 *y, *pre;
    const bf16* bias;

    __device__ __forceinline__ Pack begin(int column) const { return bias ? load(bias + column) : Pack{}; }
    __device__ __forceinline__ void apply(const Pack& biases, Place at, Pack x, bool /*fetched*/) const {
        x = store(pre + at.offset, x += biases);
        for (int i = 0; i < kPack; i++) x[i] = activation(x[i], FastSigmoid());
        store(y + at.offset, x);
    }
};

// For an epilogue that reads a matrix shaped like its result.
struct Reading : Epilogue {
    const bf16* matrix;

    __device__ __forceinline__ void expect(Place at) const { prefetch(matrix + at.offset); }
    __device__ __forceinline__ Packed<bf16> read(Place at) const { return fetch(matrix + at.offset); }
};

struct GeluBackward : Reading {
    bf16* dpre;
    float* partial_sums;
    int64_t width;

    __device__ __forceinline__ void apply(Pack& sum, Place at, Pack d, const Packed<bf16>& pre) const {
        for (int i = 0; i < kPack; i++) d[i] *= activation_slope(unpack(pre)[i], FastSigmoid());
        sum += store(dpre + at.offset, d);
    }
    __device__ __forceinline__ void end(Pack sum, int tile_row, int column, bool real) const {
        sum = warp_sum<kBoxPacks>(sum);
        if (real && thread_in_block() % kWarp < kBoxPacks) store(partial_sums + tile_row * width + column, sum);
    }
};

struct AddStochastically : Reading {
    bf16* sums;
    RoundingKey key;
    int64_t first_index;

    __device__ __forceinline__ void apply(const Pack& /*kept*/, Place at, Pack term, const Packed<bf16>& sum) const {
        store_stochastically(sums + at.offset, term += unpack(sum), key, first_index + at.offset);
    }
};

struct Exp : Epilogue {
    bf16* y;
    float* partial_sums;
    const float* shifts;
    int64_t rows, V;

    __device__ __forceinline__ Pack begin(int column) const {
        Pack mask;
        for (int i = 0; i < kPack; i++) mask[i] = column + i < V ? 0 : -INFINITY;
        return mask;
    }
    __device__ __forceinline__ float read(Place at) const { return shifts[at.row]; }
    __device__ __forceinline__ void apply(const Pack& mask, Place at, Pack x, float shift) const {
        static_assert(kFusedSumColumns == kBox);
        for (int i = 0; i < kPack; i++) x[i] = fast_exp2(fmaf(x[i] - shift, kLog2e, mask[i]));
        x = store(y + at.offset, x);
        const float sum = warp_reduce<Sum, kBoxPacks>((x[0] + x[1] + (x[2] + x[3])) + (x[4] + x[5] + (x[6] + x[7])));
        if (at.column % kBox == 0) partial_sums[at.column / kBox * rows + at.row] = sum;
    }
};

}  // namespace

void fused_linear_gelu(const FusedLaunch& on, Out<2> y, Out<2> pre, In<2> x, const LinearWeights& w) {
    launch_product<false, false>(on, x, w.weight, Gelu{{}, y.data, pre.data, w.bias.data});
}

int64_t fused_gelu_backward(const FusedLaunch& on, Out<2> dpre, float* partial_sums, In<2> dy, In<2> w, In<2> pre) {
    return launch_product<false, true>(on, dy, w, GeluBackward{{{}, pre.data}, dpre.data, partial_sums, dpre.shape[1]});
}

void fused_linear_exp(const FusedLaunch& on, Out<2> y, float* partial_sums, In<2> x, In<2> w, const float* shifts,
                      int64_t V) {
    launch_product<false, false>(on, x, w, Exp{{}, y.data, partial_sums, shifts, y.shape[0], V});
}

void fused_weight_gradient(const FusedLaunch& on, const Grad<2>& dw, In<2> dy, In<2> x) {
    auto* sums = reinterpret_cast<bf16*>(dw.data);
    launch_product<true, true>(on, dy, x, AddStochastically{{{}, sums}, sums, dw.key, dw.first_index});
}

}  // namespace llmc
