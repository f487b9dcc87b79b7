#include "llmc/jinja/lexer.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>

#include "llmc/base/error.h"
#include "llmc/jinja/value.h"

namespace llmc::jinja {
namespace {

class Lexer {
public:
    explicit Lexer(std::string_view source) : rest_(source) {
        if (!rest_.empty() && rest_.back() == '\n') rest_.remove_suffix(1);
    }

    std::vector<Token> tokens() && {
        while (!rest_.empty()) read_text_and_tag();
        add(Token::Kind::End, "the end");
        return std::move(tokens_);
    }

private:
    void add(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
    bool next_is(std::string_view text) const { return rest_.substr(0, text.size()) == text; }

    std::string_view take(size_t size) {
        const std::string_view taken = rest_.substr(0, size);
        rest_.remove_prefix(taken.size());
        line_ += int(std::count(taken.begin(), taken.end(), '\n'));
        if (!taken.empty()) at_line_start_ = taken.back() == '\n';
        return taken;
    }

    bool skip(std::string_view text) { return next_is(text) && !take(text.size()).empty(); }
    void skip_space() { take(rest_.size() - strip(rest_, true, false).size()); }

    void read_text_and_tag() {
        size_t at = rest_.find('{');
        while (at < rest_.size() && rest_.substr(at + 1, 1).find_first_of("{%#") != 0) at = rest_.find('{', at + 1);
        const bool began_a_line = at_line_start_;
        std::string_view text = take(at);
        const std::string_view opener = take(2);
        if (skip("-")) {
            text = strip(text, false, true);
        } else if (!skip("+") && !opener.empty() && opener != "{{") {
            const size_t line = text.rfind('\n') + 1;
            if ((line > 0 || began_a_line) && strip(text.substr(line)).empty()) text = text.substr(0, line);
        }
        if (!text.empty()) add(Token::Kind::Text, text);
        if (opener == "{#") {
            const size_t end = rest_.find("#}");
            if (end == std::string::npos) fail("line {}: a comment is not closed", line_);
            take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
            closes("#}");
        } else if (!opener.empty()) {
            add(Token::Kind::Symbol, opener);
            read_inside(opener == "{{" ? "}}" : "%}");
        }
    }

    bool closes(const std::string& closer) {
        if (skip("-" + closer)) return skip_space(), true;
        if (closer != "}}" && skip("+" + closer)) return true;
        if (!skip(closer)) return false;
        if (closer != "}}") skip("\n");
        return true;
    }

    void read_inside(const std::string& closer) {
        constexpr const char* kWord = "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
        for (int braces = 0; skip_space(), braces > 0 || !closes(closer);) {
            if (rest_.empty()) fail("line {}: a tag is not closed with {}", line_, closer);
            if (next_is("'") || next_is("\"")) {
                add(Token::Kind::String, read_string());
            } else if (const std::string_view word = take(rest_.find_first_not_of(kWord)); !word.empty()) {
                add(word[0] <= '9' ? Token::Kind::Number : Token::Kind::Symbol, word);
            } else {
                braces += int(next_is("{")) - int(next_is("}"));
                const bool is_pair = next_is("==") || next_is("!=") || next_is("<=") || next_is(">=") || next_is("//");
                add(Token::Kind::Symbol, take(is_pair ? 2 : 1));
            }
        }
        add(Token::Kind::Symbol, closer);
    }

    std::string read_string() {
        const std::string_view quote = take(1);
        std::string text;
        while (!skip(quote)) {
            if (rest_.size() < 2) fail("line {}: a string is not closed", line_);
            text += skip("\\") ? read_escape() : std::string(take(1));
        }
        return text;
    }

    std::string read_escape() {
        constexpr std::string_view kLetters = "abfnrtv\\'\"", kMeanings = "\a\b\f\n\r\t\v\\'\"";
        const char letter = take(1)[0];
        if (letter == '\n') return "";
        if (const size_t at = kLetters.find(letter); at != std::string::npos) return {kMeanings[at]};
        if (letter == 'N' || (letter >= '0' && letter <= '7') || (letter & 0x80) != 0)
            fail("line {}: an octal, named or non-ASCII escape is not supported", line_);
        if (letter != 'x' && letter != 'u' && letter != 'U') return {'\\', letter};
        const std::string_view digits = take(letter == 'x' ? 2 : (letter == 'u' ? 4 : 8));
        int32_t code = -1;
        if (std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr != digits.end() ||
            !utf8proc_codepoint_valid(code))
            fail("line {}: the escape \\{} names no character", line_, letter);
        uint8_t bytes[4];
        return {bytes, bytes + utf8proc_encode_char(code, bytes)};
    }

    std::string_view rest_;
    int line_ = 1;
    bool at_line_start_ = true;
    std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokens_of(std::string_view source) { return Lexer(source).tokens(); }

}  // namespace llmc::jinja
