// Measures the device memory that cuBLASLt and cuDNN take for themselves, so that the memory plan can count it.
#include "llmc/cuda/attention_cudnn.h"
#include "llmc/cuda/blas.cuh"

namespace llmc {

int64_t Device::free_bytes_beside_libraries(bool with_cudnn) {
    constexpr int64_t kSide = 16;
    // No run fits in less, and the plan's refusal says more than a failed allocation would.
    if (free_bytes() < reserved_bytes()) return free_bytes();
    cudaStream_t stream = compute_stream(*this);

    std::unique_ptr<CudnnAttention> cudnn;
    try {
        if (with_cudnn && kPrecision == DType::BF16) cudnn = CudnnAttention::start(stream, properties(*this).major);
    } catch (const CudnnRefusal&) {  // uses_cudnn meets it again, and reports it
    }

    // cuBLASLt loads little until its first product.
    DeviceBuffer workspace(*this, kBlasWorkspaceBytes, "cuBLASLt's workspace");
    Tuner tuner(*this, workspace);
    Blas blas({stream, workspace.data()}, tuner, false);
    {
        const DeviceBuffer matrices = zeros(*this, 2 * kSide * kSide * size_of(kPrecision), "a first product");
        blas.run(
            {kSide, kSide, kSide, {matrices.data(), true}, {matrices.data()}, matrices.data() + matrices.bytes() / 2});
        synchronize();
    }
    workspace = {};  // the plan counts it with the other workspaces
    return free_bytes();
}

}  // namespace llmc
