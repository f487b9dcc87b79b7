// What the CUDA ops share: the stream, the workspace and the libraries.
#pragma once
#include <future>
#include <set>

#include "llmc/cuda/attention_cudnn.h"
#include "llmc/cuda/fp8.cuh"
#include "llmc/cuda/kernel.cuh"

namespace llmc {

constexpr int64_t kRowFactorBytes = 16384 * sizeof(float);  // for the most rows that a Head takes at once

struct Ops::State {
    State(Device& device, const OpsConfig& config);

    // Memory that one op may use as it likes until the next op begins.
    template <class T>
    T* scratch() const {
        return reinterpret_cast<T*>(scratch_memory.data());
    }

    // How many rows of `width` partial sums a two-stage reduction should write, given how many it would like.
    int64_t partial_rows(int64_t wanted, int64_t width) const;

    // How many such rows to write for the column sums of `values`, if each thread takes one pack of columns.
    int64_t stripes(In<2> values) const;

    Blas& blas() const { return *loading_blas.get(); }
    CudnnAttention& cudnn() const { return *loading_cudnn.get(); }
    int64_t cudnn_workspace_bytes(bool backward) const;

    // The second stream's workspace is the end of the scratch.
    BlasStream main_blas_stream() const { return {stream, blas_memory.data()}; }
    BlasStream second_blas_stream() const {
        return {second_stream.get(), scratch_memory.data() + scratch_memory.bytes() - kBlasWorkspaceBytes};
    }

    Device& device;
    OpsConfig config;
    cudaStream_t stream;
    OwnedStream second_stream = make_stream();
    Event stream_event = make_event();  // orders the two streams
    int multiprocessors;
    DeviceBuffer blas_memory, scratch_memory;
    DeviceBuffer document_table{device, sizeof(CudnnAttention::DocumentTable), "the table of packed documents"};
    DeviceBuffer row_factors{device, kRowFactorBytes, "the output layer's factors"};
    Tuner tuner;
    Fp8Operands fp8;
    // By the result and its rows; null where one has failed.
    std::map<std::pair<const floatX*, int64_t>, Owned<cudaGraphExec_t, cudaGraphExecDestroy>> recordings;
    std::map<CudnnAttention::Pass, bool> cudnn_serves;
    std::set<std::string> attention_notices;  // those already given
    std::shared_future<std::unique_ptr<Blas>> loading_blas;
    std::shared_future<std::unique_ptr<CudnnAttention>> loading_cudnn;  // not valid if cuDNN is not wanted
};

// Steps that more than one op takes.
void add_to_gradient(cudaStream_t stream, GradSink sum, const Array& values);
void add_dropped_column_sums(Ops::State& s, const Grad<1>& total, In<2> values, const Dropout& dropout);

// Each of up to three totals of one width has `rows` rows of partial sums, behind those of the total before it.
// If the first is absent, all must be.
void add_partial_rows(const Ops::State& s, std::initializer_list<Grad<1>> totals, const float* partials, int64_t rows);

// y = GELU(x), for a forward or a backward product to read.
void gelu_forward(Ops::State& s, OperandOut y, In<2> x, bool for_backward);

void cache_prompt(const Ops::State& s, const AttentionActivations& a);
void cached_attention(const Ops::State& s, const AttentionActivations& a);

inline CudnnAttention::Pass cudnn_pass(const AttentionShape& s, bool backward) {
    return {s.B, s.T, s.H, s.D, backward, false, s.K};
}

// Plans the pass if it is new, and says why if cuDNN refuses it.
bool uses_cudnn(Ops::State& s, const CudnnAttention::Pass& pass);

// Whether cuDNN's backward pass works in attention_backward's `spare`, and not in the scratch.
bool cudnn_uses_spare(const OpsConfig& config);

}  // namespace llmc
