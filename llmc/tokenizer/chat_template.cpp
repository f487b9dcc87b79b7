#include "llmc/tokenizer/chat_template.h"

#include "llmc/base/error.h"
#include "llmc/jinja/render.h"

namespace llmc {
namespace {

using jinja::Value;

constexpr const char* kDefaultTemplate =
#include "dev/tools/gpt2tool/default_template.inc"
    ;

// While the template runs, a special token's name in a message is its id between two noncharacters, so that only the
// template's own names become tokens. The first of the two stands for itself as the id -1.
constexpr std::string_view kOpen = "\ufdd0", kClose = "\ufdd1";

std::map<std::string, int32_t, std::less<>> special_ids_of(const Vocabulary& vocabulary) {
    std::map<std::string, int32_t, std::less<>> ids{{std::string(kOpen), -1}};
    for (int32_t id = 0; id < int32_t(vocabulary.tokens.size()); id++) {
        if (vocabulary.roles[id] == Vocabulary::Role::Special && !vocabulary.tokens[id].empty())
            ids.emplace(vocabulary.tokens[id], id);
    }
    return ids;
}

Pattern pattern_of(const std::map<std::string, int32_t, std::less<>>& ids, const std::string& origin) {
    std::vector<std::string> names;
    names.reserve(ids.size());
    for (const auto& entry : ids) names.push_back(entry.first);
    return {any_of(names), origin};
}

}  // namespace

ChatTemplate::ChatTemplate(Tokenizer& tokenizer)
    : tokenizer_(tokenizer),
      special_ids_(special_ids_of(tokenizer.vocabulary())),
      special_names_(pattern_of(special_ids_, tokenizer.describe())) {
    if (!tokenizer.settings().chat_template.empty()) end_of_turn_ = find_end_of_turn();
}

// A base model's folder often has a template whose end of a turn is not among its stop tokens.
int32_t ChatTemplate::find_end_of_turn() {
    const std::string answer = "\ufdd1answer", text = render({{"user", "question"}, {"assistant", answer}}, false);
    int32_t found = -1;
    special_names_.cut(std::string_view(text).substr(std::min(text.find(answer), text.size())),
                       [&](std::string_view part, bool is_special) {
                           if (is_special && found < 0) found = special_ids_.find(part)->second;
                       });
    return found;
}

std::string ChatTemplate::escaped(std::string_view text) {
    std::string result;
    special_names_.cut(text, [&](std::string_view part, bool is_name) {
        const bool hides = is_name && (part == kOpen || !tokenizer_.takes_special_tokens());
        result += hides ? fmt::format("{}{}{}", kOpen, special_ids_.find(part)->second, kClose) : std::string(part);
    });
    return result;
}

std::string ChatTemplate::unescaped(std::string_view text) const {
    std::string result;
    for (size_t open = 0, close = 0; (close = text.find(kClose, open = text.find(kOpen))) != std::string::npos;
         text.remove_prefix(close + kClose.size())) {
        const auto id = int32_t(strtol(&text[open + kOpen.size()], nullptr, 10));
        result += text.substr(0, open);
        result += id < 0 ? std::string(kOpen) : tokenizer_.decode(id);
    }
    return result += text;
}

std::string ChatTemplate::render(const std::vector<ChatMessage>& messages, bool asks) {
    const TokenizerSettings& settings = tokenizer_.settings();
    const bool is_own = !settings.chat_template.empty();
    std::map<std::string, std::string> names = settings.names;
    if (!is_own) {
        names = {{"bos_token", tokenizer_.decode(tokenizer_.document_start())},
                 {"eos_token", tokenizer_.decode(tokenizer_.end_of_text())}};
    }
    try {
        jinja::List turns;
        for (const auto& [role, content] : messages)
            turns.push_back(
                Value::of_dict({{"role", Value::of_text(role)}, {"content", Value::of_text(escaped(content))}}));
        jinja::Dict variables{{"messages", Value::of_list(turns)},
                              {"add_generation_prompt", Value::of_bool(asks)},
                              {"tools", Value::none()},
                              {"documents", Value::none()}};
        for (const auto& [role, name] : names) variables.emplace_back(role, Value::of_text(name));
        return jinja::render(is_own ? settings.chat_template : kDefaultTemplate, variables);
    } catch (const Error& error) {
        fail(
            "the chat template{} fails ({}); put another in chat_template.jinja beside the tokenizer, or leave --chat "
            "out",
            is_own ? fmt::format(" in '{}'", settings.template_path) : "", error.what());
    }
}

std::vector<int32_t> ChatTemplate::encode(const std::vector<ChatMessage>& messages, bool asks) {
    const std::string text = render(messages, asks);
    std::vector<int32_t> ids;
    size_t done = 0;
    const auto encode_up_to = [&](size_t end) {
        const std::vector<int32_t> part =
            tokenizer_.encode(unescaped(std::string_view(text).substr(done, end - done)), "the prompt", done == 0);
        ids.insert(ids.end(), part.begin(), part.end());
    };
    special_names_.cut(text, [&](std::string_view name, bool is_special) {
        if (!is_special || name == kOpen) return;
        const int32_t id = special_ids_.find(name)->second;
        if (tokenizer_.vocabulary().affects_neighbours.count(id) && !tokenizer_.settings().chat_template.empty()) {
            fail(
                "the chat template uses {}, whose options in '{}' change the text beside it; set its lstrip, rstrip, "
                "single_word and normalized to false",
                name, tokenizer_.describe());
        }
        encode_up_to(name.data() - text.data());
        ids.push_back(id);
        done = name.data() - text.data() + name.size();
    });
    encode_up_to(text.size());
    if (ids.empty()) fail("the chat template in '{}' gives no text; mend it", tokenizer_.settings().template_path);
    return ids;
}

}  // namespace llmc
