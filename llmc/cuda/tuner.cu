#include "llmc/cuda/tuner.cuh"

#include <algorithm>
#include <vector>

#include "llmc/base/host.h"
#include "llmc/cuda/kernel.cuh"

namespace llmc {

// There is no memory for a second copy of a result, so results are compared through two numbers for each run of
// neighbouring values. Errors add up in a sum with random signs as they do in a norm, and do not cancel.
struct Tuner::Fingerprint {
    double signed_sum, squares;
};

namespace {

// Start-up matters too. An op that is met after this much timing keeps its plain candidate.
constexpr double kBudgetSeconds = 2;

// Candidates take turns, so that a change in the clock rate affects them all. Each keeps its best round.
constexpr int kRounds = 2, kCallsPerRound = 3;

// A smaller gain is noise, and would only make two machines choose differently.
constexpr float kLeastGain = 0.01F;

constexpr int64_t kMostFingerprints = 32768, kFewestValuesEach = 256;

// A warp a fingerprint.
template <class T>
__global__ void fingerprint_kernel(Tuner::Fingerprint* fingerprints, const T* values, int64_t count, int64_t each) {
    const int64_t warp = thread_in_grid() / kWarp, lane = thread_in_grid() % kWarp;
    double signed_sum = 0, squares = 0;
    for (int64_t i = warp * each + lane; i < (warp + 1) * each && i < count; i += kWarp) {
        const double value = to_float(values[i]);
        signed_sum += mix64(i) & 1 ? value : -value;
        squares += value * value;
    }
    const Tuner::Fingerprint sums{warp_reduce<Sum>(signed_sum), warp_reduce<Sum>(squares)};
    if (lane == 0) fingerprints[warp] = sums;
}

// Small values get the allowance of typical ones, because they may be what is left of a cancellation. NaN fails.
Tuner::Verdict judge(const std::vector<Tuner::Fingerprint>& got, const std::vector<Tuner::Fingerprint>& want,
                     double tolerance) {
    double typical = 0;
    for (const Tuner::Fingerprint& part : want) typical += part.squares / double(want.size());
    if (typical == 0 || !std::isfinite(typical)) return Tuner::Verdict::Unknown;
    for (size_t i = 0; i < want.size(); i++) {
        const double allowed = tolerance * std::sqrt(std::max(want[i].squares, typical));
        const bool close = std::abs(got[i].signed_sum - want[i].signed_sum) <= allowed &&
                           std::abs(std::sqrt(got[i].squares) - std::sqrt(want[i].squares)) <= allowed;
        if (!close) return Tuner::Verdict::Different;
    }
    return Tuner::Verdict::Same;
}

}  // namespace

std::vector<Tuner::Fingerprint> Tuner::fingerprints(const Array& result) {
    const int64_t each = std::max(ceil_div(result.count, kMostFingerprints), kFewestValuesEach);
    std::vector<Fingerprint> on_host(ceil_div(result.count, each));
    auto* on_device = reinterpret_cast<Fingerprint*>(workspace_.data());
    with_type(result.dtype, [&](auto value) {
        using T = decltype(value);
        launch(stream_, fingerprint_kernel<T>, grid_for(int64_t(on_host.size()) * kWarp), on_device,
               elements<T>(result), result.count, each);
    });
    device_.download(on_host.data(), on_device, int64_t(on_host.size() * sizeof(Fingerprint)));
    return on_host;
}

Tuner::Verdict Tuner::compare(const Candidates& candidates, int index) {
    const auto results_of = [&](int candidate) {
        for (const Array& result : candidates.results) {
            if (result) check(cudaMemsetAsync(result.data, 0xff, result.bytes(), stream_), "fill memory with NaN");
        }
        if (candidates.prepare) candidates.prepare(candidate);
        candidates.run(candidate);
        std::vector<std::vector<Fingerprint>> all;
        for (const Array& result : candidates.results) {
            if (result) all.push_back(fingerprints(result));
        }
        return all;
    };
    const auto want = results_of(0), got = results_of(index), again = results_of(index);
    for (size_t i = 0; i < want.size(); i++) {
        if (const Verdict verdict = judge(got[i], want[i], candidates.tolerance); verdict != Verdict::Same)
            return verdict;
        if (judge(again[i], got[i], 0) != Verdict::Same) return Verdict::Different;
    }
    return Verdict::Same;
}

float Tuner::milliseconds(const Candidates& candidates, int index) {
    const Event start = make_event(cudaEventDefault), end = make_event(cudaEventDefault);
    candidates.run(index);  // loads the kernel, and keeps the device busy while the host gets ahead
    check(cudaEventRecord(start.get(), stream_), "record an event");
    for (int call = 0; call < kCallsPerRound; call++) candidates.run(index);
    check(cudaEventRecord(end.get(), stream_), "record an event");
    check(cudaEventSynchronize(end.get()), "time a kernel");
    float elapsed = 0;
    check(cudaEventElapsedTime(&elapsed, start.get(), end.get()), "time a kernel");
    return elapsed;
}

// The budget cuts the timing short, and never the check.
int Tuner::choose(const std::string& key, const Candidates& candidates) {
    const int count = candidates.count;
    const double deadline = now() + seconds_left_;
    std::vector<float> best(count, INFINITY);
    for (int turn = 0; turn < kRounds * count && now() < deadline; turn++) {
        best[turn % count] = std::min(best[turn % count], milliseconds(candidates, turn % count));
    }
    seconds_left_ = deadline - now();
    best[0] *= 1 - kLeastGain;
    for (;;) {
        const int fastest = int(std::min_element(best.begin(), best.end()) - best.begin());
        const Verdict verdict = fastest == 0 ? Verdict::Unknown : compare(candidates, fastest);
        if (verdict != Verdict::Different) return verdict == Verdict::Same ? fastest : 0;
        notice("kernel {} for '{}' is rejected: its result differs from the plain kernel's, or from run to run",
               fastest, key);
        best[fastest] = INFINITY;
    }
}

void Tuner::run(const std::string& key, const Candidates& candidates) {
    if (tuning_ && candidates.count > 1 && choices_.count(key) == 0) {
        const int index = choose(key, candidates);
        choices_[key] = index;
        if (candidates.prepare) candidates.prepare(index);  // a rejected kernel may have left NaN
    }
    const auto choice = choices_.find(key);
    candidates.run(choice != choices_.end() && choice->second < candidates.count ? choice->second : 0);
}

bool Tuner::trusts(const std::string& key, const Candidates& candidates) {
    if (choices_.count(key) == 0) {
        const Verdict verdict = compare(candidates, 1);
        if (verdict == Verdict::Unknown) return true;  // the next call compares again
        choices_[key] = verdict == Verdict::Same ? 1 : 0;
    }
    return choices_[key] == 1;
}

KernelChoices Tuner::tune(const std::function<void()>& rehearse) {
    choices_.clear();
    met_.clear();
    seconds_left_ = kBudgetSeconds;
    tuning_ = true;
    rehearse();
    tuning_ = false;
    return choices_;
}

}  // namespace llmc
