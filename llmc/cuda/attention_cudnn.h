// cuDNN's flash attention in BF16, with its deterministic backward pass. NVIDIA's frontend headers
// take minutes to compile, so they stay behind this interface, which includes nothing of ours.
#pragma once
#include <cuda_runtime.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace llmc {

struct CudnnRefusal : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Tensors are laid out as in AttentionActivations. Every function may throw CudnnRefusal.
class CudnnAttention {
public:
    struct Shape {
        int64_t B, T, H, D;
        bool backward = false;  // whether that pass is wanted too
    };

    // What the memory plan sets aside. If cuDNN asks for more, the batch runs in parts.
    static int64_t workspace_allowance(Shape shape);

    // For passes whose workspaces will have these sizes.
    static std::unique_ptr<CudnnAttention> plan(Shape shape, cudaStream_t stream, int64_t forward_bytes,
                                                int64_t backward_bytes);

    virtual ~CudnnAttention() = default;
    virtual void forward(void* y, float* lse, void* qkv, void* workspace) = 0;
    virtual void backward(void* dqkv, const void* dy, void* y, float* lse, void* qkv, void* workspace) = 0;

    // Why there is no plan for the backward pass, or empty. The forward pass may have one all the same.
    virtual const std::string& backward_refusal() const = 0;
    virtual std::string describe() const = 0;
};

}  // namespace llmc
