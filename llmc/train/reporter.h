// A run's results, on stdout and in main.log in llm.c's line formats, and in metrics.jsonl.
#pragma once
#include <cstdint>
#include <optional>
#include <string>

#include "llmc/infer/evaluation.h"
#include "llmc/model/dpo.h"
#include "llmc/train/run_log.h"
#include "llmc/train/update_guard.h"

namespace llmc {

// JSON cannot hold NaN or infinity, so they become null.
inline std::string json_number(double value) { return std::isfinite(value) ? fmt::format("{:.9g}", value) : "null"; }

struct StepResult {
    float loss = 0, norm = 0, learning_rate = 0;
    Verdict verdict;
    double seconds = 0;
    std::optional<Preferences> preferences{};  // with --dpo
};

class Reporter {
public:
    // `ideal_seconds` is a step's time at the device's peak, where that is known. `logs` may be null.
    Reporter(int64_t steps, int64_t tokens_per_step, std::optional<double> ideal_seconds, LogFiles* logs);

    void parent(int64_t step, const std::string& path);
    void validation(int64_t step, const Score& all, const std::vector<std::pair<std::string, Score>>& sources,
                    const std::optional<Preferences>& preferences);
    void hellaswag(int64_t step, int64_t correct, int64_t examples);
    void step(int64_t step, const StepResult& result);
    void gpu(const std::string& telemetry);
    void finish() const;
    void flush_logs();

private:
    void write_logs(const std::string& line, const std::string& json);

    int64_t steps_, tokens_per_step_;
    std::optional<double> ideal_seconds_;
    LogFiles* logs_;
    bool log_failing_ = false, stdout_failed_ = false, telemetry_missed_ = false;

    // The first step of a process pays for warming up, so the averages leave it out.
    int64_t steps_seen_ = 0;
    double first_seconds_ = 0, later_seconds_ = 0, rate_average_ = 0;
};

}  // namespace llmc
