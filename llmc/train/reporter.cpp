#include "llmc/train/reporter.h"

#include <cstdio>
#include <utility>

#include "llmc/base/error.h"

namespace llmc {

Reporter::Reporter(int64_t steps, int64_t tokens_per_step, std::optional<double> ideal_seconds, std::optional<File> log)
    : steps_(steps), tokens_per_step_(tokens_per_step), ideal_seconds_(ideal_seconds), log_(std::move(log)) {}

void Reporter::validation(int64_t step, double loss) {
    printf("val loss %f\n", loss);
    write_log(strprintf("s:%ld tel:%.4f\n", step, loss));
}

void Reporter::step(int64_t step, const StepResult& r) {
    constexpr double kKept = 0.95;
    double rate = double(tokens_per_step_) / r.seconds;
    if (steps_seen_ == 0) {
        first_seconds_ = r.seconds;
    } else {
        later_seconds_ += r.seconds;
        rate_average_ = kKept * rate_average_ + (1 - kKept) * rate;
        rate = rate_average_ / (1 - std::pow(kKept, steps_seen_));
    }
    steps_seen_++;

    if (!r.verdict.apply()) printf("skipping update due to %s\n", r.verdict.reason_to_skip.c_str());
    const std::string mfu = ideal_seconds_ ? strprintf("%.1f%%", 100 * *ideal_seconds_ / r.seconds) : "n/a";
    printf("step %4ld/%ld | loss %7.6f (%+.2fz)| norm %6.4f (%+.2fz)| lr %.2e | %.2f ms | %s bf16 MFU | %.0f tok/s\n",
           step + 1, steps_, r.loss, r.verdict.loss_z, r.norm, r.verdict.norm_z, r.learning_rate, 1e3 * r.seconds,
           mfu.c_str(), rate);
    write_log(strprintf("s:%ld trl:%.4f lr:%.6f norm:%.2f\n", step, r.loss, r.learning_rate, r.norm));
}

void Reporter::gpu(const std::string& telemetry) {
    if (!telemetry.empty()) {
        printf("    %s\n", telemetry.c_str());
    } else if (!std::exchange(telemetry_missed_, true)) {
        notice("-lg shows nothing here: it needs a GPU and the driver's libnvidia-ml.so.1");
    }
}

void Reporter::finish() const {
    const double average = steps_seen_ > 1 ? later_seconds_ / double(steps_seen_ - 1) : first_seconds_;
    printf("total average iteration time: %f ms\n", 1e3 * average);
}

// A log line is not worth a run.
void Reporter::write_log(const std::string& line) {
    if (!log_) return;
    try {
        log_->append(line);
        log_failing_ = false;
    } catch (const Error& error) {
        if (!log_failing_) notice("training goes on without its log: %s", error.what());
        log_failing_ = true;
    }
}

}  // namespace llmc
