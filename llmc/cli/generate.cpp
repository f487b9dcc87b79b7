// The generate command.
#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <utility>

#include "llmc/base/convert.h"
#include "llmc/base/text.h"
#include "llmc/cli/commands.h"
#include "llmc/infer/chat.h"
#include "llmc/infer/sampler.h"
#include "llmc/train/device_memory.h"

namespace llmc {
namespace {

constexpr size_t kMostPromptBytes = 16 * kMiB;

std::string read_prompt(const Options& options) {
    if (options.prompt) return clean_text(*options.prompt, "--prompt");
    if (isatty(STDIN_FILENO)) notice("reading the prompt from the terminal; end it with Ctrl-D, or use --prompt");
    std::string bytes(kMostPromptBytes + 1, '\0');
    bytes.resize(fread(bytes.data(), 1, bytes.size(), stdin));
    if (ferror(stdin)) fail("cannot read standard input: {}; give the text as --prompt", errno_text());
    if (bytes.size() > kMostPromptBytes)
        fail("standard input is over the limit of 16 MiB for a prompt; give only its end");
    return clean_text(bytes, "standard input");
}

// The line end after a question is how it was typed or piped, and no part of it.
std::string trimmed(const std::string& text) {
    constexpr const char* kSpace = " \t\n\v\f\r";
    const size_t first = text.find_first_not_of(kSpace);
    return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

// An answer as a message: without the space that came before it, and without the bytes of broken characters.
std::string text_of(const std::vector<int32_t>& answer, const Tokenizer& tokenizer) {
    std::string bytes, text;
    for (const int32_t token : answer) bytes += tokenizer.decode(token);
    for (size_t at = starts_with(bytes, " ") ? 1 : 0; at < bytes.size();) {
        const int length = utf8_length(std::string_view(bytes).substr(at));
        text.append(bytes, at, std::max(length, 0));
        at += std::max(length, 1);
    }
    return text;
}

// The next line that is not blank, or nothing at Ctrl-D.
std::optional<std::string> read_question() {
    for (std::string line; fputs("> ", stderr), std::getline(std::cin, line);) {
        if (std::string question = trimmed(clean_text(line, "the question")); !question.empty()) return question;
    }
    fputs("\n", stderr);
    return std::nullopt;
}

std::string too_long(int64_t length, int64_t T) {
    return fmt::format("the prompt has {} tokens with its markers, and the context is {}; ask one shorter question",
                       length, T);
}

// Prints up to `most` tokens as they are drawn, and returns them. An answer's first token brings a space, which is not
// shown.
std::vector<int32_t> print_drawn(Sampler& sampler, int64_t most, const Tokenizer& tokenizer,
                                 const std::optional<ChatTemplate>& chat, const Options& o) {
    PrintableText text;
    std::vector<int32_t> tokens;
    while (int64_t(tokens.size()) < most && !ferror(stdout)) {
        const int32_t token = sampler.next();
        if ((chat ? chat->stops_at(token) : tokenizer.is_stop(token)) && !o.keep_going) break;
        const std::string bytes = tokenizer.decode(token);
        say("{}", text.add(bytes.substr(o.chat && tokens.empty() && starts_with(bytes, " ") ? 1 : 0)));
        fflush(stdout);
        tokens.push_back(token);
    }
    say("\n");
    return tokens;
}

}  // namespace

void run_generate(RunConfig& run) {
    const Options& o = run.options;
    Device device;
    Tokenizer tokenizer = find_tokenizer(run);
    const bool converses = o.chat && !o.prompt && isatty(STDIN_FILENO);
    const std::string text = converses ? "" : read_prompt(o);
    std::optional<ChatTemplate> chat;
    if (o.chat) chat.emplace(tokenizer);
    const std::vector<int32_t> prompt = chat ? Conversation(*chat).ask(o.prompt ? text : trimmed(text), INT64_MAX)
                                             : tokenizer.encode_prompt(text, "the prompt", run.traits.marks_prompts);
    tokenizer.warn_of_spelled_end_of_text(tokenizer.count_spelled_end_of_text(text), "the prompt");
    if (!tokenizer.why_ids_only().empty()) notice("the output will show token ids: {}", tokenizer.why_ids_only());
    const auto length = int64_t(prompt.size());
    // A continuation needs only the latest text, but an answer means nothing once its question has left the context.
    const bool answers = o.chat || run.traits.marks_prompts;
    if (length > run.shape.T && answers && !converses) fail("{}", too_long(length, run.shape.T));
    if (length > run.shape.T) notice("the prompt has {} tokens, and the model sees its last {}", length, run.shape.T);
    const int64_t window = run.shape.T = run.shape.window =
        converses ? run.shape.T : std::min(run.shape.T, length + o.max_tokens);
    Comm comm(device, run.group);
    run.fit_memory(measure_memory(comm, o).available);

    Replica replica = open_replica(comm, run);
    std::optional<AtomicFile> logits_file;
    if (!o.logits.empty()) logits_file.emplace(o.logits);
    const auto next_logits = [&](const std::vector<int32_t>& tokens, int64_t past) {
        std::vector<float> logits = replica.next_logits(tokens, past);
        if (find_non_finite({reinterpret_cast<std::byte*>(logits.data()), DType::FP32, int64_t(logits.size())}) >= 0)
            fail("the logits are NaN or infinite: this model has diverged; use an earlier one");
        if (logits_file) logits_file->file().append(bytes_of(logits));
        return logits;
    };
    // The seed is hashed, because llm.c's generator must not start at 0, and gives similar draws for similar seeds.
    uint64_t seed = o.seed ? mix64(*o.seed + 1) : kSampleSeed;
    const auto draw_after = [&](const std::vector<int32_t>& tokens) {
        Sampler sampler(next_logits, tokens, window, {float(o.temperature), o.top_k, o.top_p},
                        std::exchange(seed, mix64(seed)));
        if (!answers || o.keep_going) return print_drawn(sampler, o.max_tokens, tokenizer, chat, o);
        const int64_t room = window + 1 - int64_t(tokens.size());
        std::vector<int32_t> answer = print_drawn(sampler, std::min(o.max_tokens, room), tokenizer, chat, o);
        if (int64_t(answer.size()) == room) {
            notice("the answer is cut short at {} tokens, where it fills the context of {}", room, window);
        } else if (int64_t(answer.size()) == o.max_tokens) {
            notice("the answer is cut short by --max-tokens {}", o.max_tokens);
        }
        return answer;
    };

    if (converses) {
        notice("ask a question on each line, and end with Ctrl-D");
        Conversation conversation(*chat);
        while (const std::optional<std::string> question = read_question()) {
            if (const auto alone = int64_t(Conversation(*chat).ask(*question, window).size()); alone > window) {
                print_message("error", too_long(alone, window));
                continue;
            }
            const int64_t forgotten = conversation.forgotten_turns();
            const std::vector<int32_t> turns = conversation.ask(*question, window - std::min(o.max_tokens, window / 2));
            if (forgotten == 0 && conversation.forgotten_turns() > 0)
                notice("the context is full, so from here on the oldest turns are dropped");
            conversation.add_answer(text_of(draw_after(turns), tokenizer));
        }
    } else {
        const double start = now();
        const size_t count = draw_after(prompt).size();
        const double seconds = now() - start;
        fprintf(stderr, "%zu tokens in %.3f s, %.1f tok/s\n", count, seconds, double(count) / seconds);
    }
    if (logits_file) logits_file->commit();
}

}  // namespace llmc
