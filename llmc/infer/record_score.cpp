#include "llmc/infer/record_score.h"

#include <algorithm>

namespace llmc {
namespace {

// A chat is rendered anew for each answer.
constexpr int64_t kMostAnswers = 500;

size_t shared_length(const std::vector<int32_t>& a, const std::vector<int32_t>& b) {
    return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

}  // namespace

std::vector<ScoredRow> RecordEncoder::rows_of(const Record& record) {
    if (!record.messages.empty()) return answer_rows(record);
    if (record.system) fail("'system' belongs to a chat; write the record as 'messages'");
    if (record.text) return text_rows(*record.text);
    if (!record.completion) fail("it has a 'prompt' and no 'completion' to score; add one, or name the field 'text'");
    return {completion_row(record.prompt.value_or(""), *record.completion)};
}

std::vector<ScoredRow> RecordEncoder::text_rows(const std::string& text) {
    std::vector<int32_t> ids = tokenizer_.encode(text, "the text");
    const int32_t start = tokenizer_.document_start(), end = tokenizer_.end_of_text();
    if (start == end || ids.empty() || ids.front() != start) ids.insert(ids.begin(), start);
    if (start != end && ids.back() != end) ids.push_back(end);
    std::vector<ScoredRow> rows;
    for (int64_t first = 0, size = int64_t(ids.size()); first + 1 < size; first += T_)
        rows.push_back(row_after({}, {ids.begin() + first, ids.begin() + std::min(first + T_ + 1, size)}));
    return rows;
}

// The prompt is encoded alone, as generate has it, unless the tokenizer would then give the completion a space.
ScoredRow RecordEncoder::completion_row(const std::string& prompt, const std::string& completion) {
    const Vocabulary& vocabulary = tokenizer_.vocabulary();
    const bool apart = vocabulary.byte_fallback.empty();
    const std::vector<int32_t> asked = tokenizer_.encode_prompt(prompt, "the prompt", true);
    std::vector<int32_t> whole = apart ? tokenizer_.encode(completion, "the completion", false)
                                       : tokenizer_.encode_prompt(prompt + completion, "the completion", true);
    if (apart) whole.insert(whole.begin(), asked.begin(), asked.end());
    const std::string eos = tokenizer_.settings().name_of("eos_token");
    const auto named = std::find_if(vocabulary.stops.begin(), vocabulary.stops.end(),
                                    [&](int32_t id) { return tokenizer_.decode(id) == eos; });
    whole.push_back(named == vocabulary.stops.end() ? tokenizer_.end_of_text() : *named);
    return row_after(asked, std::move(whole));
}

// Answers share a row, unless the template writes an earlier one differently once a question follows it.
std::vector<ScoredRow> RecordEncoder::answer_rows(const Record& record) {
    ChatTemplate& chat = chat_ ? *chat_ : chat_.emplace(tokenizer_);
    const std::vector<ChatMessage> turns = record.conversation();
    const size_t added = turns.size() - record.messages.size();
    std::vector<ScoredRow> rows;
    int64_t answers = 0;
    for (auto turn = turns.begin(); turn != turns.end(); ++turn) {
        if (turn->role != "assistant" || record.unscored.count(turn - turns.begin() - added) > 0) continue;
        if (++answers > kMostAnswers) fail("it has over {} answers; split it", kMostAnswers);
        const std::vector<int32_t> asked = chat.encode({turns.begin(), turn});
        std::vector<int32_t> whole = chat.encode({turns.begin(), turn + 1}, false);
        const auto answer = whole.rend() - int64_t(shared_length(asked, whole));
        const auto stop = std::find_if(whole.rbegin(), answer, [&](int32_t token) { return chat.stops_at(token); });
        if (stop != answer) whole.erase(stop.base(), whole.end());
        ScoredRow row = row_after(asked, std::move(whole));
        if (!rows.empty() && shared_length(rows.back().tokens, row.tokens) == rows.back().tokens.size()) {
            std::copy(rows.back().is_target.begin(), rows.back().is_target.end(), row.is_target.begin());
            rows.pop_back();
        }
        rows.push_back(std::move(row));
    }
    if (rows.empty()) fail("it has no assistant's message to score; add one");
    return rows;
}

ScoredRow RecordEncoder::row_after(const std::vector<int32_t>& prompt, std::vector<int32_t> whole) const {
    if (int64_t(whole.size()) > T_ + 1)
        fail("it needs a context of {} tokens or more, and -t is {}; raise -t, or shorten it", whole.size() - 1, T_);
    std::vector<bool> is_target(whole.size(), true);
    std::fill_n(is_target.begin(), std::max<size_t>(shared_length(prompt, whole), 1), false);
    return {std::move(whole), std::move(is_target)};
}

RecordScore score_rows(const BatchLosses& losses_of, const std::vector<ScoredRow>& rows, int64_t T) {
    RecordScore score;
    for (const ScoredRow& row : rows) {
        const int64_t inputs = int64_t(row.tokens.size()) - 1;
        Batch batch(1, std::min(round_up(inputs, kLengthStep), T));
        batch.masked = true;
        for (int64_t t = 0; t < inputs; t++) {
            batch.inputs[t] = row.tokens[t];
            if (row.is_target[t + 1]) batch.targets[t] = row.tokens[t + 1];
        }
        for (const float loss : losses_of(batch)) score.log_probability -= loss;
        score.targets += std::count(row.is_target.begin(), row.is_target.end(), true);
    }
    return score;
}

}  // namespace llmc
