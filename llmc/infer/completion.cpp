#include "llmc/infer/completion.h"

#include <algorithm>
#include <optional>

#include "llmc/base/parallel.h"

namespace llmc {

Completion::Completion(StopRule rule, const std::vector<int32_t>& prompt, int64_t most_tokens)
    : rule_(std::move(rule)), most_tokens_(most_tokens) {
    size_t reach = 0;
    for (const std::string& stop : rule_.strings) reach = std::max(reach, stop.size());
    for (auto token = prompt.rbegin(); token != prompt.rend() && text_.size() < reach; ++token)
        text_.insert(0, rule_.tokenizer.decode(*token));
    prompt_bytes_ = text_.size();
}

std::string Completion::add(int32_t token) {
    stopped_ = rule_.is_stop_token(token);
    if (stopped_) return "";
    const size_t before = text_.size();
    text_ += rule_.tokenizer.decode(token);
    tokens_++;
    stopped_ = std::any_of(rule_.strings.begin(), rule_.strings.end(), [&](const std::string& stop) {
        return text_.find(stop, before - std::min(before, stop.size() - 1)) != std::string::npos;
    });
    return text_.substr(before);
}

// A library picks its kernel, and so the order of its sums, by the shape of a product. So that no shape follows from a
// prompt's neighbours, each prompt has a pass of its own, and every step has all the rows, even idle ones.
void generate_in_batches(const BatchedModel& model, int64_t count, const std::function<Generation(int64_t)>& start,
                         const std::function<void(int64_t, const Completion&)>& finish) {
    const int64_t B = model.sequences;
    std::vector<std::optional<Generation>> rows(B);
    std::vector<int64_t> indices(B);
    const auto draw = [&](int64_t b, std::vector<float> logits) {
        rows[b]->completion.add(rows[b]->sequence.draw(std::move(logits)));
    };
    int64_t started = 0;
    // Leaves the row with a sequence that needs a step, or idle if none is left.
    const auto prepare = [&](int64_t b) {
        while (rows[b] || started < count) {
            if (!rows[b]) rows[b].emplace(start(indices[b] = started++));
            if (rows[b]->completion.ended()) {
                finish(indices[b], rows[b]->completion);
                rows[b].reset();
            } else if (rows[b]->sequence.is_cached()) {
                return;
            } else {
                draw(b, model.prompt_logits(rows[b]->sequence.context(), b));
            }
        }
    };
    for (;;) {
        Batch batch(B, 1);
        for (int64_t b = 0; b < B; b++) {
            prepare(b);
            if (!rows[b]) continue;
            batch.inputs[b] = rows[b]->sequence.context().back();
            batch.positions[b] = int32_t(rows[b]->sequence.context().size() - 1);
        }
        if (std::none_of(rows.begin(), rows.end(), [](const auto& row) { return row.has_value(); })) return;
        const std::vector<float> logits = model.step_logits(batch);
        const int64_t V = int64_t(logits.size()) / B;
        parallel_for(B, [&](int64_t b) {
            if (rows[b]) draw(b, {logits.begin() + b * V, logits.begin() + (b + 1) * V});
        });
    }
}

}  // namespace llmc
