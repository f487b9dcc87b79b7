// Chooses among kernels that do the same work, by timing them on the real operands. Candidate 0 is the plain one.
// Another is chosen only if it gives the same result on this card, and gives it twice, bit for bit.
#pragma once
#include <functional>
#include <set>
#include <string>

#include "llmc/cuda/runtime.cuh"
#include "llmc/ops.h"

namespace llmc {

template <class T, int Rank>
Array as_array(Tensor<T, Rank> tensor) {
    return {reinterpret_cast<std::byte*>(tensor.data), kDTypeOf<T>, tensor.size()};
}

struct Candidates {
    int count;
    std::function<void(int index)> run;
    std::array<Array, 2> results;  // what a run writes; one may be absent

    // For an op that reads its results too: gives them the same values each time. Otherwise they start as NaN.
    std::function<void(int index)> prepare = nullptr;

    // As a share of the values' size. Right results differ by a few roundings to BF16, or to TF32.
    double tolerance = kPrecision == DType::BF16 ? 0x1p-5 : 0x1p-8;
};

class Tuner {
public:
    // `workspace` is used between the candidates' runs only.
    Tuner(Device& device, const DeviceBuffer& workspace)
        : device_(device), stream_(compute_stream(device)), workspace_(workspace) {}

    // Runs the candidate that is chosen for `key`. During tune(), a new key first has them timed and checked.
    void run(const std::string& key, const Candidates& candidates);

    // Whether candidate 1 may stand in for candidate 0. Unless the choices say, this compares them, even outside
    // tune().
    bool trusts(const std::string& key, const Candidates& candidates);

    KernelChoices tune(const std::function<void()>& rehearse);
    void use(const KernelChoices& choices) { choices_ = choices; }

    // True once for each key, during tune().
    bool first_meets(const std::string& key) { return tuning_ && met_.insert(key).second; }
    Device& device() const { return device_; }

    // Unknown: the plain result is all zeros, or not finite, and so proves nothing.
    enum class Verdict { Same, Different, Unknown };
    Verdict compare(const Candidates& candidates, int index);

    struct Fingerprint;

private:
    int choose(const std::string& key, const Candidates& candidates);
    float milliseconds(const Candidates& candidates, int index);
    std::vector<Fingerprint> fingerprints(const Array& result);

    Device& device_;
    cudaStream_t stream_;
    const DeviceBuffer& workspace_;
    KernelChoices choices_;
    std::set<std::string> met_;
    bool tuning_ = false;
    double seconds_left_ = 0;
};

}  // namespace llmc
