#include "llmc/cuda/tuner.cuh"

#include <algorithm>
#include <vector>

#include "llmc/base/host.h"

namespace llmc {
namespace {

// Start-up matters too. Whatever is met after this long keeps its first candidate.
constexpr double kBudgetSeconds = 2;

// Candidates take turns, so that a change of clocks touches all alike, and each keeps its best round.
constexpr int kRounds = 2, kCallsPerRound = 3;

// Less than this is noise, and would only make two machines choose differently.
constexpr float kLeastGain = 0.01F;

}  // namespace

float Tuner::milliseconds(const Candidate& candidate, int index) {
    const Event start = make_event(cudaEventDefault), end = make_event(cudaEventDefault);
    candidate(index);  // loads the kernel, and keeps the device busy while the host gets ahead
    check(cudaEventRecord(start.get(), stream_), "record an event");
    for (int call = 0; call < kCallsPerRound; call++) candidate(index);
    check(cudaEventRecord(end.get(), stream_), "record an event");
    check(cudaEventSynchronize(end.get()), "time a kernel");
    float elapsed = 0;
    check(cudaEventElapsedTime(&elapsed, start.get(), end.get()), "time a kernel");
    return elapsed;
}

int Tuner::fastest(int count, const Candidate& candidate) {
    const double deadline = now() + seconds_left_;
    std::vector<float> best(count, INFINITY);
    for (int turn = 0; turn < kRounds * count && now() < deadline; turn++) {
        best[turn % count] = std::min(best[turn % count], milliseconds(candidate, turn % count));
    }
    seconds_left_ = deadline - now();
    best[0] *= 1 - kLeastGain;
    return int(std::min_element(best.begin(), best.end()) - best.begin());
}

void Tuner::run(const std::string& key, int count, const Candidate& candidate) {
    if (tuning_ && count > 1 && choices_.count(key) == 0) {
        const int index = fastest(count, candidate);
        choices_[key] = index;
    }
    const auto choice = choices_.find(key);
    candidate(choice != choices_.end() && choice->second < count ? choice->second : 0);
}

KernelChoices Tuner::tune(const std::function<void()>& rehearse) {
    choices_.clear();
    seconds_left_ = kBudgetSeconds;
    tuning_ = true;
    rehearse();
    tuning_ = false;
    return choices_;
}

}  // namespace llmc
