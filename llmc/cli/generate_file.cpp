// generate --prompts
#include "llmc/base/checksum.h"
#include "llmc/cli/generation.h"
#include "llmc/infer/records.h"
#include "llmc/model/head.h"
#include "llmc/tokenizer/json_string.h"
#include "llmc/train/device_memory.h"

namespace llmc {
namespace {

constexpr int64_t kDefaultSequences = 16;

struct Request {
    std::string opening;
    std::vector<int32_t> prompt;
    bool is_chat;
    int64_t most_tokens;
    uint64_t seed;
};

std::vector<Request> read_requests(const RunConfig& run, Tokenizer& tokenizer, std::optional<ChatTemplate>& chat) {
    const Options& o = run.options;
    const int64_t T = run.shape.T;
    std::vector<Request> requests;
    int64_t too_long = 0, spelled_out = 0;
    for_each_record("--prompts", o.prompts, [&](const Record& record) {
        const bool is_chat = o.chat || record.system || !record.messages.empty();
        std::vector<ChatMessage> turns = record.conversation(o.system);
        if (turns.back().role == "assistant") turns.pop_back();  // the model answers anew
        if (turns.empty() || turns.back().role != "user") fail("it ends with no user's message to answer; add one");
        if (is_chat && !chat) chat.emplace(tokenizer);
        std::vector<int32_t> prompt =
            is_chat ? chat->encode(turns)
                    : tokenizer.encode_prompt(turns[0].content, "the prompt", run.traits.marks_prompts);
        spelled_out += tokenizer.count_spelled_end_of_text(turns.back().content);
        const auto length = int64_t(prompt.size());
        const bool answers = is_chat || run.traits.marks_prompts;
        if (length > T && answers) fail("{}", prompt_too_long(length, T));
        too_long += int64_t(length > T);
        // The draws follow from the record itself, so they differ between prompts and stay when lines move.
        const RoundingKey key = RoundingKey().with(o.seed.value_or(kSampleSeed)).with(record.seed);
        const uint64_t seed = key.with(Checksum().add(prompt.data(), length * int64_t{sizeof(int32_t)}).value()).value;
        const int64_t most = answers && !o.keep_going ? std::min(o.max_tokens, T + 1 - length) : o.max_tokens;
        requests.push_back({record.opening, std::move(prompt), is_chat, most, seed});
    });
    tokenizer.warn_of_spelled_end_of_text(spelled_out, "--prompts");
    if (too_long > 0) notice("{} prompt(s) have over {} tokens, and the model sees only their ends", too_long, T);
    return requests;
}

std::string result_fields(const Request& request, const Completion& completion) {
    return fmt::format(R"("text":{},"tokens":{},"finish_reason":"{}")",
                       json_string(request.is_chat ? without_first_space(completion.text()) : completion.text()),
                       completion.tokens(), completion.stopped() ? "stop" : "length");
}

}  // namespace

void generate_for_file(RunConfig& run, Device& device, Tokenizer& tokenizer) {
    const Options& o = run.options;
    if (o.prompt || !o.logits.empty())
        fail_usage("{} is for a single prompt; leave out either it or --prompts", o.prompt ? "--prompt" : "--logits");
    std::optional<ChatTemplate> chat;
    const std::vector<Request> requests = read_requests(run, tokenizer, chat);
    if (!tokenizer.why_ids_only().empty()) notice("the output will show token ids: {}", tokenizer.why_ids_only());
    int64_t longest = 0;
    for (const Request& request : requests)
        longest = std::max(longest, int64_t(request.prompt.size()) + request.most_tokens);
    const int64_t window = run.shape.T = run.shape.window = std::min(run.shape.T, longest);
    const int64_t B = run.shape.sequences = o.batch.value_or(kDefaultSequences);
    if (const int64_t most = Head::logits_shape(run.start.computed().shape(), B)[0]; B > most)
        fail_usage("-b {} is more prompts than this model decodes at once; use -b {} or less", B, most);
    Comm comm(device, run.group);
    run.fit_memory(measure_memory(comm, o).available);

    Replica replica = open_replica(comm, run);
    const BatchedModel model{
        B, [&](const auto& prompt, int64_t sequence) { return finite_logits(replica.prompt_logits(prompt, sequence)); },
        [&](const Batch& batch) { return finite_logits(replica.step_logits(batch)); }};
    const auto start = [&](int64_t index) {
        const Request& request = requests[index];
        return Generation{
            {request.prompt, window, sampling_rule(o), request.seed},
            {stop_rule(o, tokenizer, request.is_chat ? &*chat : nullptr), request.prompt, request.most_tokens}};
    };
    const double began = now();
    int64_t printed = 0, tokens = 0;
    {
        Progress progress("generating", int64_t(requests.size()), stderr, Progress::Unit::Records);
        std::map<int64_t, std::string> waiting;  // for an earlier record to end
        generate_in_batches(model, int64_t(requests.size()), start, [&](int64_t index, const Completion& completion) {
            waiting[index] = result_fields(requests[index], completion);
            tokens += completion.tokens();
            progress.advance(1);
            for (; waiting.count(printed) > 0; printed++)
                print_result_line(requests[printed].opening, waiting.extract(printed).mapped());
        });
    }
    print_generation_rate(tokens, now() - began);
}

}  // namespace llmc
