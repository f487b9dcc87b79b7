// Takes the place of attention_cudnn.cpp in a build without cuDNN.
#include "llmc/cuda/attention_cudnn.h"

namespace llmc {

int64_t CudnnAttention::workspace_allowance(Shape /*shape*/) { return 0; }

std::unique_ptr<CudnnAttention> CudnnAttention::plan(Shape /*shape*/, cudaStream_t /*stream*/,
                                                     int64_t /*forward_bytes*/, int64_t /*backward_bytes*/) {
    throw CudnnRefusal("this build has no cuDNN; install cuDNN 9 and run make again");
}

}  // namespace llmc
