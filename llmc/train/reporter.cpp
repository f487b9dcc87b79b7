#include "llmc/train/reporter.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "llmc/base/json_number.h"

namespace llmc {
namespace {

// For a person only: scripts get llm.c's line as it is.
std::string time_left(double seconds) {
    if (!isatty(STDOUT_FILENO)) return "";
    const auto left = int64_t(std::min(seconds, 1e12));
    return left >= 3600 ? strprintf(" | %ldh %02ldm left", left / 3600, left / 60 % 60)
                        : strprintf(" | %ldm %02lds left", left / 60, left % 60);
}

}  // namespace

Reporter::Reporter(int64_t steps, int64_t tokens_per_step, std::optional<double> ideal_seconds,
                   std::optional<LogFiles> logs)
    : steps_(steps), tokens_per_step_(tokens_per_step), ideal_seconds_(ideal_seconds), logs_(std::move(logs)) {}

void Reporter::validation(int64_t step, double loss) {
    say("val loss %f\n", loss);
    write_logs(strprintf("s:%ld tel:%.4f", step, loss),
               strprintf(R"({"step":%ld,"val_loss":%s})", step, json_number(loss).c_str()));
}

void Reporter::hellaswag(int64_t step, int64_t correct, int64_t examples) {
    const double accuracy = double(correct) / double(examples);
    say("HellaSwag: %ld/%ld = %f\n", correct, examples, accuracy);
    write_logs(strprintf("s:%ld eval:%.4f", step, accuracy),
               strprintf(R"({"step":%ld,"hellaswag":%.9g})", step, accuracy));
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

    if (!r.verdict.apply()) say("skipping update due to %s\n", r.verdict.reason_to_skip.c_str());
    const std::string mfu = ideal_seconds_ ? strprintf("%.1f%%", 100 * *ideal_seconds_ / r.seconds) : "n/a";
    say("step %4ld/%ld | loss %7.6f (%+.2fz)| norm %6.4f (%+.2fz)| lr %.2e | %.2f ms | %s bf16 MFU | %.0f tok/s%s\n",
        step + 1, steps_, r.loss, r.verdict.loss_z, r.norm, r.verdict.norm_z, r.learning_rate, 1e3 * r.seconds,
        mfu.c_str(), rate, time_left(double((steps_ - step - 1) * tokens_per_step_) / rate).c_str());
    write_logs(
        strprintf("s:%ld trl:%.4f lr:%.6f norm:%.2f", step, r.loss, r.learning_rate, r.norm),
        strprintf(
            R"({"step":%ld,"loss":%s,"norm":%s,"lr":%.9g,"seconds":%.6g,"tokens_per_second":%.6g,"mfu":%s,"skipped":%s})",
            step + 1, json_number(r.loss).c_str(), json_number(r.norm).c_str(), r.learning_rate, r.seconds,
            double(tokens_per_step_) / r.seconds, json_number(ideal_seconds_.value_or(NAN) / r.seconds).c_str(),
            r.verdict.apply() ? "false" : "true"));
}

void Reporter::gpu(const std::string& telemetry) {
    if (!telemetry.empty()) {
        say("    %s\n", telemetry.c_str());
    } else if (!std::exchange(telemetry_missed_, true)) {
        notice("-lg shows nothing here: it needs a GPU and the driver's libnvidia-ml.so.1");
    }
}

void Reporter::finish() const {
    const double average = steps_seen_ > 1 ? later_seconds_ / double(steps_seen_ - 1) : first_seconds_;
    say("total average iteration time: %f ms\n", 1e3 * average);
}

// A log line is not worth a run.
void Reporter::write_logs(const std::string& line, const std::string& json) {
    if (!logs_) return;
    try {
        logs_->main.append(line + "\n");
        logs_->metrics.append(json + "\n");
        log_failing_ = false;
    } catch (const Error& error) {
        if (!log_failing_) notice("training goes on without its log: %s", error.what());
        log_failing_ = true;
    }
}

}  // namespace llmc
