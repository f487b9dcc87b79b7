// The generate command.
#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <utility>

#include "llmc/base/convert.h"
#include "llmc/base/text.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/generation.h"
#include "llmc/infer/chat.h"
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
std::string message_of(const Completion& answer) {
    const std::string bytes = without_first_space(answer.text());
    std::string text;
    for (size_t at = 0; at < bytes.size();) {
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

// Prints the tokens as they are drawn.
Completion print_drawn(Sampler& sampler, Completion completion, bool is_chat) {
    PrintableText text;
    while (!completion.ended() && !ferror(stdout)) {
        const std::string bytes = completion.add(sampler.next());
        say("{}", text.add(is_chat && completion.tokens() == 1 ? without_first_space(bytes) : bytes));
        fflush(stdout);
    }
    say("\n");
    return completion;
}

}  // namespace

std::string prompt_too_long(int64_t length, int64_t T) {
    return fmt::format("the prompt has {} tokens with its markers, and the context is {}; ask one shorter question",
                       length, T);
}

std::vector<float> finite_logits(std::vector<float> logits) {
    if (find_non_finite({reinterpret_cast<std::byte*>(logits.data()), DType::FP32, int64_t(logits.size())}) >= 0)
        fail("the logits are NaN or infinite: this model has diverged; use an earlier one");
    return logits;
}

void print_generation_rate(int64_t tokens, double seconds) {
    say_aside("{} tokens in {:.3f} s, {:.1f} tok/s\n", tokens, seconds, double(tokens) / seconds);
}

void run_generate(RunConfig& run) {
    const Options& o = run.options;
    Device device;
    Tokenizer tokenizer = find_tokenizer(run);
    if (!o.prompts.empty()) return generate_for_file(run, device, tokenizer);
    if (o.batch) fail_usage("-b is the number of prompts that --prompts decodes at once; give that, or leave -b out");
    const bool converses = o.chat && !o.prompt && isatty(STDIN_FILENO);
    const std::string text = converses ? "" : read_prompt(o);
    std::optional<ChatTemplate> chat;
    if (o.chat) chat.emplace(tokenizer);
    const std::vector<int32_t> prompt =
        chat ? Conversation(*chat, o.system).ask(o.prompt ? text : trimmed(text), INT64_MAX)
             : tokenizer.encode_prompt(text, "the prompt", run.traits.marks_prompts);
    tokenizer.warn_of_spelled_end_of_text(tokenizer.count_spelled_end_of_text(text), "the prompt");
    if (!tokenizer.why_ids_only().empty()) notice("the output will show token ids: {}", tokenizer.why_ids_only());
    const auto length = int64_t(prompt.size());
    // A continuation needs only the latest text, but an answer means nothing once its question has left the context.
    const bool answers = o.chat || run.traits.marks_prompts;
    if (length > run.shape.T && answers && !converses) fail("{}", prompt_too_long(length, run.shape.T));
    if (length > run.shape.T) notice("the prompt has {} tokens, and the model sees its last {}", length, run.shape.T);
    const int64_t window = run.shape.T = run.shape.window =
        converses ? run.shape.T : std::min(run.shape.T, length + o.max_tokens);
    Comm comm(device, run.group);
    run.fit_memory(measure_memory(comm, o).available);

    Replica replica = open_replica(comm, run);
    std::optional<AtomicFile> logits_file;
    if (!o.logits.empty()) logits_file.emplace(o.logits);
    const auto next_logits = [&](const std::vector<int32_t>& tokens, int64_t past) {
        std::vector<float> logits = finite_logits(replica.next_logits(tokens, past));
        if (logits_file) logits_file->file().append(bytes_of(logits));
        return logits;
    };
    // The seed is hashed, because llm.c's generator must not start at 0, and gives similar draws for similar seeds.
    uint64_t seed = o.seed ? mix64(*o.seed + 1) : kSampleSeed;
    const auto draw_after = [&](const std::vector<int32_t>& tokens) {
        Sampler sampler(next_logits, tokens, window, sampling_rule(o), std::exchange(seed, mix64(seed)));
        const bool stays = answers && !o.keep_going;
        const int64_t room = window + 1 - int64_t(tokens.size());
        Completion answer = print_drawn(sampler,
                                        {stop_rule(o, tokenizer, chat ? &*chat : nullptr), tokens,
                                         stays ? std::min(o.max_tokens, room) : o.max_tokens},
                                        o.chat);
        if (!stays || answer.stopped()) return answer;
        if (answer.tokens() == room) {
            notice("the answer is cut short at {} tokens, where it fills the context of {}", room, window);
        } else if (answer.tokens() == o.max_tokens) {
            notice("the answer is cut short by --max-tokens {}", o.max_tokens);
        }
        return answer;
    };

    if (converses) {
        notice("ask a question on each line, and end with Ctrl-D");
        Conversation conversation(*chat, o.system);
        while (const std::optional<std::string> question = read_question()) {
            if (const auto alone = int64_t(Conversation(*chat, o.system).ask(*question, window).size());
                alone > window) {
                print_message("error", prompt_too_long(alone, window));
                continue;
            }
            const int64_t forgotten = conversation.forgotten_turns();
            const std::vector<int32_t> turns = conversation.ask(*question, window - std::min(o.max_tokens, window / 2));
            if (forgotten == 0 && conversation.forgotten_turns() > 0)
                notice("the context is full, so from here on the oldest turns are dropped");
            conversation.add_answer(message_of(draw_after(turns)));
        }
    } else {
        const double start = now();
        const int64_t count = draw_after(prompt).tokens();
        print_generation_rate(count, now() - start);
    }
    if (logits_file) logits_file->commit();
}

}  // namespace llmc
