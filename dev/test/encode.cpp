// For the tests of the tokenizer: `encode TOKENIZER [--special-tokens] [MODE]` prints a line of ids for each
// zero-terminated text on stdin. The modes:
//   --prompt   as `generate` encodes a prompt
//   --chat     the text is messages, each a role, \x1f, the content and \x1e; the answer is asked for after a user's
//   --decode   prints the ids' bytes in hexadecimal
//   --jinja    the text is a template, and the line is its output in hexadecimal, or the error after a "!"
#include <iostream>
#include <set>
#include <sstream>

#include "llmc/base/error.h"
#include "llmc/jinja/render.h"
#include "llmc/params/shape.h"
#include "llmc/tokenizer/chat_template.h"

namespace {

std::vector<llmc::ChatMessage> messages_in(const std::string& text) {
    std::vector<llmc::ChatMessage> messages;
    std::istringstream stream(text);
    for (llmc::ChatMessage next; std::getline(stream, next.role, '\x1f') && std::getline(stream, next.content, '\x1e');)
        messages.push_back(next);
    return messages;
}

std::string in_hex(const std::string& bytes) {
    std::string digits;
    for (const unsigned char byte : bytes) digits += fmt::format("{:02x}", byte);
    return digits;
}

std::string rendered(const std::string& source) try {
    return in_hex(llmc::jinja::render(source, {}));
} catch (const llmc::Error& error) {
    return "!" + llmc::printable(error.what());
}

}  // namespace

int main(int argc, char** argv) {
    try {
        const std::set<std::string> flags(argv + 1, argv + argc);
        llmc::Tokenizer tokenizer(argc > 1 ? argv[1] : "", {}, llmc::kMaxVocabulary,
                                  flags.count("--special-tokens") > 0);
        std::optional<llmc::ChatTemplate> chat;
        if (flags.count("--chat")) chat.emplace(tokenizer);
        const auto encode = [&](const std::string& text) {
            if (flags.count("--prompt")) return tokenizer.encode_prompt(text, "standard input", true);
            if (!chat) return tokenizer.encode(text, "standard input");
            const std::vector<llmc::ChatMessage> messages = messages_in(text);
            return chat->encode(messages, messages.back().role == "user");
        };
        for (std::string text; std::getline(std::cin, text, '\0'); std::cout << '\n') {
            if (flags.count("--jinja")) {
                std::cout << rendered(text);
                continue;
            }
            for (const int32_t id : encode(text))
                std::cout << (flags.count("--decode") ? in_hex(tokenizer.decode(id)) : std::to_string(id)) << ' ';
        }
        return 0;
    } catch (const std::exception&) {
        return llmc::report_current_error();
    }
}
