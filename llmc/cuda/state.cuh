// What the CUDA ops share: the stream, the workspace and the libraries.
#pragma once
#include <future>

#include "llmc/cuda/attention_cudnn.h"
#include "llmc/cuda/blas.cuh"
#include "llmc/cuda/kernel.cuh"

namespace llmc {

struct Ops::State {
    State(Device& device, const OpsConfig& config);

    // Memory that one op may use as it likes until the next op begins.
    template <class T>
    T* scratch() const {
        return reinterpret_cast<T*>(scratch_memory.data());
    }

    // How many rows of `width` partial sums a two-stage reduction should write, given how many it would like.
    int64_t partial_rows(int64_t wanted, int64_t width) const;

    Blas& blas() const { return *loading_blas.get(); }

    // Null unless cuDNN has working plans for exactly this shape.
    CudnnAttention* cudnn_for(const AttentionShape& shape);
    void abandon_cudnn(const char* reason);

    Device& device;
    OpsConfig config;
    cudaStream_t stream;
    int multiprocessors;
    DeviceBuffer blas_memory, scratch_memory;
    std::shared_future<std::unique_ptr<Blas>> loading_blas;
    std::future<std::unique_ptr<CudnnAttention>> planning_cudnn;
    std::unique_ptr<CudnnAttention> cudnn;
};

// Steps that more than one op takes.
void add_partial_rows(const Ops::State& s, const Grad<1>& total, const float* partials, int64_t rows);
void add_column_sums(const Ops::State& s, const Grad<1>& total, In<2> values);
void cached_attention(const Ops::State& s, const AttentionActivations& a);
void gelu_backward(const Ops::State& s, Out<2> grad, In<2> x);  // grad *= GELU'(x)

}  // namespace llmc
