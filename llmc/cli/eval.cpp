// The eval command.
#include <cmath>

#include "llmc/cli/commands.h"
#include "llmc/infer/record_score.h"
#include "llmc/train/data_sources.h"
#include "llmc/train/device_memory.h"
#include "llmc/train/reporter.h"
#include "llmc/train/tokenizer_choice.h"

namespace llmc {
namespace {

Score score_with_progress(Replica& replica, ValidationLoader& data, const Tokenizer& tokenizer, const RunConfig& run) {
    Progress progress("evaluating", data.distinct_rows() * data.T(), stderr, Progress::Unit::Tokens);
    const auto losses_of = [&](const Batch& batch) {
        std::vector<float> losses = replica.losses(batch);
        progress.advance(batch.B * batch.T);
        return losses;
    };
    return score(losses_of, data, tokenizer, run.shape.B, run.group);
}

void score_each_record(RunConfig& run, Device& device, Tokenizer& tokenizer) {
    const Options& o = run.options;
    if (o.hellaswag || o.val_batches || (!o.train_data && !o.val_data))
        fail_usage("--per-record scores all the records of one file; give it with -i, and leave out -h and -m");
    require_models_own(run, tokenizer);
    RecordEncoder encoder(tokenizer, run.shape.T);
    std::vector<std::pair<std::string, std::vector<ScoredRow>>> records;
    for_each_record(o.train_data ? "-i" : "-j", o.train_data.value_or(o.val_data.value_or("")),
                    [&](const Record& record) { records.emplace_back(record.opening, encoder.rows_of(record)); });
    run.shape.B = 1;
    Comm comm(device, run.group);
    run.fit_memory(measure_memory(comm, o).available);

    Replica replica = open_replica(comm, run);
    Progress progress("evaluating", int64_t(records.size()), stderr, Progress::Unit::Records);
    for (const auto& [opening, rows] : records) {
        const auto [sum, targets] =
            score_rows([&](const Batch& batch) { return replica.losses(batch); }, rows, run.shape.T);
        if (!std::isfinite(sum)) fail("the loss is {:f}: this model has diverged; evaluate an earlier one", -sum);
        const double loss = -sum / double(targets);
        print_result_line(
            opening, fmt::format(R"("loss":{},"perplexity":{},"tokens":{},"log_probability":{})", json_number(loss),
                                 json_number(std::exp(loss)), targets, json_number(sum)));
        progress.advance(1);
    }
}

}  // namespace

void run_eval(RunConfig& run) {
    const Options& o = run.options;
    const int64_t V = run.layout.shape().vocabulary, B = run.shape.B, T = run.shape.T;
    Device device;
    Tokenizer tokenizer = find_tokenizer(run);
    if (o.train_data && o.val_data) fail_usage("eval takes one set of data; give -i or -j, not both");
    if (o.per_record) return score_each_record(run, device, tokenizer);
    if (o.val_batches == 0) fail_usage("-m 0 would evaluate nothing; leave it out to take all the data");
    std::optional<HellaSwag> hellaswag;
    std::optional<ValidationLoader> data;
    if (o.hellaswag) hellaswag.emplace(o.hellaswag_data.value_or(kDefaultHellaSwag), V, T);
    if (o.train_data || o.val_data || !o.hellaswag) {
        Corpus corpus = open_to_score(run, o.train_data ? "-i" : "-j",
                                      o.train_data.value_or(o.val_data.value_or(kDefaultValData)), tokenizer);
        data.emplace(std::move(corpus), B, T, o.val_batches.value_or(-1), ValidationLoader::Coverage::EveryTokenOnce);
    }
    Comm comm(device, run.group);
    run.fit_memory(measure_memory(comm, o).available);

    Replica replica = open_replica(comm, run);
    std::string fields;
    if (data) {
        const Score score = score_with_progress(replica, *data, tokenizer, run);
        const double loss = score.loss, bits = score.bits_per_byte();
        if (!std::isfinite(loss)) fail("the loss is {:f}: this model has diverged; evaluate an earlier one", loss);
        if (!o.json) say("loss {:f} | perplexity {:.4f} | {} tokens\n", loss, std::exp(loss), score.targets);
        if (!o.json && std::isfinite(bits)) say_aside("bits per byte {:f}\n", bits);
        fields += fmt::format(R"(,"loss":{},"perplexity":{},"tokens":{})", json_number(loss),
                              json_number(std::exp(loss)), score.targets);
        if (std::isfinite(bits)) fields += R"(,"bits_per_byte":)" + json_number(bits);
    }
    if (hellaswag) {
        const int64_t correct =
                          hellaswag->count_correct([&](const Batch&batch) { return replica.losses(batch); }, B * T),
                      total = hellaswag->examples();
        const double accuracy = double(correct) / double(total);
        if (!o.json) say("HellaSwag: {}/{} = {:f}\n", correct, total, accuracy);
        fields += fmt::format(R"(,"hellaswag":{},"hellaswag_correct":{},"hellaswag_examples":{})",
                              json_number(accuracy), correct, total);
    }
    if (o.json) say("{{{}}}\n", fields.substr(1));
}

}  // namespace llmc
