#include "llmc/train/update_guard.h"

#include <numeric>

#include "llmc/base/error.h"

namespace llmc {

double OutlierDetector::add(double value) {
    window_.push_back(value);
    if (window_.size() <= kWindow) return NAN;
    window_.erase(window_.begin());
    // Summed afresh: running sums drift, and can make the variance negative.
    const double mean = std::accumulate(window_.begin(), window_.end(), 0.0) / kWindow;
    double variance = 0;
    for (const double x : window_) variance += (x - mean) * (x - mean) / kWindow;
    return variance > 0 ? (value - mean) / std::sqrt(variance) : 0;
}

Verdict UpdateGuard::judge(float loss, float norm) {
    Verdict verdict;
    if (!std::isfinite(loss) || !std::isfinite(norm)) {
        non_finite_steps_++;
        verdict.reason_to_skip = std::isfinite(loss) ? "non-finite grad norm" : "non-finite loss";
        return verdict;
    }
    non_finite_steps_ = 0;
    verdict.loss_z = losses_.add(loss);
    verdict.norm_z = norms_.add(norm);
    if (loss_threshold_ > 0 && verdict.loss_z > loss_threshold_) {
        verdict.reason_to_skip = strprintf("loss z-score of %f", verdict.loss_z);
    } else if (norm_threshold_ > 0 && verdict.norm_z > norm_threshold_) {
        verdict.reason_to_skip = strprintf("grad z-score of %f", verdict.norm_z);
    }
    return verdict;
}

void UpdateGuard::require_healthy(int64_t step) const {
    if (healthy()) return;
    fail(
        "training diverged by step %ld: the loss or the gradient is NaN or infinite. No such update was applied, and "
        "no saved model was removed since; go back to an earlier one, with a lower -l or a longer -u",
        step);
}

}  // namespace llmc
