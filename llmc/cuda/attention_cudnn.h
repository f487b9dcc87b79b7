// cuDNN's flash attention in BF16, with its deterministic backward pass. NVIDIA's frontend headers
// take minutes to compile, so they stay behind this interface, which includes nothing of ours.
#pragma once
#include <cuda_runtime.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <tuple>

namespace llmc {

struct CudnnRefusal : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Every function may throw CudnnRefusal.
class CudnnAttention {
public:
    struct Pass {
        int64_t B, T, H, D;
        bool backward;
        bool packed = false;  // B documents of at most T tokens, wherever they lie
        int64_t K = H;        // key heads

        bool operator<(const Pass& other) const {
            return std::tie(B, T, H, D, backward, packed, K) <
                   std::tie(other.B, other.T, other.H, other.D, other.backward, other.packed, other.K);
        }
    };

    static constexpr int64_t kMostDocuments = 1024;  // in a packed pass

    // On the device, for a packed pass: where each document begins in the three kinds of tensor, in elements, and then
    // where the last one ends. Documents past the batch's own have no tokens.
    struct DocumentTable {
        static constexpr int64_t kEntries = kMostDocuments + 4;  // each array starts on 16 bytes
        int64_t in_qkv[kEntries], in_y[kEntries], in_lse[kEntries];
        int32_t lengths[kEntries];
    };

    // Laid out as in AttentionActivations. Only the backward pass has dqkv and dy.
    struct Tensors {
        void *qkv, *y;
        float* lse;
        void* dqkv = nullptr;
        const void* dy = nullptr;
        DocumentTable* documents = nullptr;
    };

    // What the memory plan sets aside. If cuDNN asks for more, the batch runs in parts.
    static int64_t workspace_allowance(Pass pass);

    // `major` is that of the GPU's compute capability. Given a description of a GPU, in cuDNN's JSON, plans are made
    // for that one, which need not be here. They cannot be run.
    static std::unique_ptr<CudnnAttention> start(cudaStream_t stream, int major, const std::string& description = "");

    virtual ~CudnnAttention() = default;

    // Keeps the plan, and returns how many sequences it takes at a time.
    virtual int64_t plan(Pass pass, int64_t workspace_bytes) = 0;

    // Runs a whole batch or, of a packed one, that many documents.
    virtual void run(Pass pass, const Tensors& tensors, void* workspace) = 0;
    virtual std::string describe() const = 0;
};

}  // namespace llmc
