// Chooses among kernels that do the same work, by timing them on the real operands.
#pragma once
#include <functional>
#include <string>

#include "llmc/cuda/runtime.cuh"
#include "llmc/ops.h"

namespace llmc {

class Tuner {
public:
    using Candidate = std::function<void(int index)>;

    explicit Tuner(cudaStream_t stream) : stream_(stream) {}

    // Runs the candidate that is chosen for `key`. During tune(), a new key first has them all timed.
    void run(const std::string& key, int count, const Candidate& candidate);

    KernelChoices tune(const std::function<void()>& rehearse);
    void use(const KernelChoices& choices) { choices_ = choices; }

private:
    int fastest(int count, const Candidate& candidate);
    float milliseconds(const Candidate& candidate, int index);

    cudaStream_t stream_;
    KernelChoices choices_;
    bool tuning_ = false;
    double seconds_left_ = 0;
};

}  // namespace llmc
