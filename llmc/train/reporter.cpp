#include "llmc/train/reporter.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "llmc/tokenizer/json_string.h"

namespace llmc {
namespace {

// It is shown on a terminal only, so that scripts get llm.c's line as it is.
std::string time_left(double seconds) {
    if (!isatty(STDOUT_FILENO)) return "";
    const auto left = int64_t(std::min(seconds, 1e12));
    return left >= 3600 ? fmt::format(" | {}h {:02}m left", left / 3600, left / 60 % 60)
                        : fmt::format(" | {}m {:02}s left", left / 60, left % 60);
}

std::string columns_of(const Preferences& p) {
    return fmt::format("margin {:+.4f} | accuracy {:.3f}", p.margin(), p.accuracy);
}

std::string json_fields_of(const Preferences& p, const char* prefix) {
    return fmt::format(R"(,"{0}margin":{1},"{0}accuracy":{2},"{0}chosen_reward":{3},"{0}rejected_reward":{4})", prefix,
                       json_number(p.margin()), json_number(p.accuracy), json_number(p.chosen_reward),
                       json_number(p.rejected_reward));
}

}  // namespace

Reporter::Reporter(int64_t steps, int64_t tokens_per_step, std::optional<double> ideal_seconds, LogFiles* logs)
    : steps_(steps), tokens_per_step_(tokens_per_step), ideal_seconds_(ideal_seconds), logs_(logs) {}

void Reporter::parent(int64_t step, const std::string& path) {
    if (!logs_) return;
    logs_->metrics.add(fmt::format(R"({{"step":{},"parent":{}}})", step, json_string(path)));
    flush_logs();
}

void Reporter::validation(int64_t step, const Score& all, const std::vector<std::pair<std::string, Score>>& sources,
                          const std::optional<Preferences>& preferences) {
    say("val loss {:f}\n", all.loss);
    std::string json = fmt::format(R"({{"step":{},"val_loss":{})", step, json_number(all.loss)), by_source;
    if (preferences) {
        say("val {}\n", columns_of(*preferences));
        json += json_fields_of(*preferences, "val_");
    }
    if (std::isfinite(all.bits_per_byte())) {
        say_aside("val bits per byte {:f}\n", all.bits_per_byte());
        json += R"(,"val_bits_per_byte":)" + json_number(all.bits_per_byte());
    }
    for (const auto& [name, score] : sources) {
        const double bits = score.bits_per_byte();
        say("val source {:f}{} | {}\n", score.loss,
            std::isfinite(bits) ? fmt::format(" | {:f} bits per byte", bits) : "", printable(name));
        by_source += fmt::format(",{}:{}", json_string(name), json_number(score.loss));
    }
    if (!sources.empty()) json += R"(,"val_sources":{)" + by_source.substr(1) + "}";
    write_logs(fmt::format("s:{} tel:{:.4f}", step, all.loss), json + "}");
}

void Reporter::hellaswag(int64_t step, int64_t correct, int64_t examples) {
    const double accuracy = double(correct) / double(examples);
    say("HellaSwag: {}/{} = {:f}\n", correct, examples, accuracy);
    write_logs(fmt::format("s:{} eval:{:.4f}", step, accuracy),
               fmt::format(R"({{"step":{},"hellaswag":{:.9g}}})", step, accuracy));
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

    if (!r.verdict.apply()) say("skipping update due to {}\n", r.verdict.reason_to_skip);
    const std::string mfu = ideal_seconds_ ? fmt::format("{:.1f}%", 100 * *ideal_seconds_ / r.seconds) : "n/a";
    say("step {:4}/{} | loss {:7.6f} ({:+.2f}z)| norm {:6.4f} ({:+.2f}z)| lr {:.2e} | {:.2f} ms | {} bf16 MFU | {:.0f} "
        "tok/s{}{}\n",
        step + 1, steps_, r.loss, r.verdict.loss_z, r.norm, r.verdict.norm_z, r.learning_rate, 1e3 * r.seconds, mfu,
        rate, r.preferences ? " | " + columns_of(*r.preferences) : "",
        time_left(double((steps_ - step - 1) * tokens_per_step_) / rate));
    write_logs(
        fmt::format("s:{} trl:{:.4f} lr:{:.6f} norm:{:.2f}", step, r.loss, r.learning_rate, r.norm),
        fmt::format(
            R"({{"step":{},"loss":{},"norm":{},"lr":{:.9g},"seconds":{:.6g},"tokens_per_second":{:.6g},"mfu":{},"skipped":{}{}}})",
            step + 1, json_number(r.loss), json_number(r.norm), r.learning_rate, r.seconds,
            double(tokens_per_step_) / r.seconds, json_number(ideal_seconds_.value_or(NAN) / r.seconds),
            r.verdict.apply() ? "false" : "true", r.preferences ? json_fields_of(*r.preferences, "") : ""));
}

void Reporter::gpu(const std::string& telemetry) {
    if (!telemetry.empty()) {
        say("    {}\n", telemetry);
    } else if (!std::exchange(telemetry_missed_, true)) {
        notice("-lg shows nothing here: it needs a GPU and the driver's libnvidia-ml.so.1");
    }
}

void Reporter::finish() const {
    const double average = steps_seen_ > 1 ? later_seconds_ / double(steps_seen_ - 1) : first_seconds_;
    say("total average iteration time: {:f} ms\n", 1e3 * average);
}

// Output that cannot be written must not end the run.
void Reporter::write_logs(const std::string& line, const std::string& json) {
    if (ferror(stdout) && !std::exchange(stdout_failed_, true))
        notice("cannot write to standard output; training goes on without it");
    if (!logs_) return;
    logs_->main.add(line);
    logs_->metrics.add(json);
    flush_logs();
}

void Reporter::flush_logs() try {
    logs_->main.flush();
    logs_->metrics.flush();
    log_failing_ = false;
} catch (const Error& error) {
    if (!std::exchange(log_failing_, true))
        notice("the logs' lines wait in memory, and training goes on: {}", error.what());
}

}  // namespace llmc
