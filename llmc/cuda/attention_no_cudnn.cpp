// Takes the place of attention_cudnn.cpp in a build without cuDNN.
#include "llmc/cuda/attention_cudnn.h"

namespace llmc {

int64_t CudnnAttention::workspace_allowance(Pass /*pass*/) { return 0; }

std::unique_ptr<CudnnAttention> CudnnAttention::start(cudaStream_t /*stream*/, int /*major*/,
                                                      const std::string& /*description*/) {
    throw CudnnRefusal(
        "this build has no cuDNN; install cuDNN 9 and run make again, or attention uses no tensor cores");
}

}  // namespace llmc
