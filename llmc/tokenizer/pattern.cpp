#include "llmc/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cctype>

#include "llmc/base/error.h"

namespace llmc {

Pattern::Pattern(const std::string& source, std::string origin)
    : origin_(std::move(origin)), code_(nullptr, pcre2_code_free), match_(nullptr, pcre2_match_data_free) {
    int error = 0;
    size_t offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                              PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr));
    if (!code_) refuse(error);
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
    match_.reset(pcre2_match_data_create_from_pattern(code_.get(), nullptr));
}

bool Pattern::may_match_nothing() const {
    uint32_t answer = 0;
    pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &answer);
    return answer != 0;
}

void Pattern::cut(std::string_view text, const std::function<void(std::string_view, bool)>& piece) {
    size_t at = 0;
    while (at < text.size()) {
        // PCRE2 checks the UTF-8 of the whole text. Letting it do so at every word would take quadratic time.
        const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                       (at > 0 ? PCRE2_NO_UTF_CHECK : 0) | PCRE2_NOTEMPTY, match_.get(), nullptr);
        if (status == PCRE2_ERROR_NOMATCH) break;
        if (status < 0) refuse(status);
        const size_t* found = pcre2_get_ovector_pointer(match_.get());
        const size_t begin = found[0], end = found[1];
        if (begin < at || end <= begin) refuse(PCRE2_ERROR_BADOFFSET);
        if (begin > at) piece(text.substr(at, begin - at), false);
        piece(text.substr(begin, end - begin), true);
        at = end;
    }
    if (at < text.size()) piece(text.substr(at), false);
}

void Pattern::refuse(int error) const {
    PCRE2_UCHAR message[200] = {};
    pcre2_get_error_message(error, message, sizeof message);
    fail("the word pattern of '{}' fails: {}; tokenize the text with `gpt2tool prepare`", origin_,
         reinterpret_cast<const char*>(message));
}

std::string any_of(std::vector<std::string> literals) {
    std::sort(literals.begin(), literals.end(), std::greater<>());
    std::string pattern;
    for (const std::string& literal : literals) {
        if (!pattern.empty()) pattern += '|';
        for (const unsigned char c : literal)
            pattern += c < 0x80 && !isalnum(c) ? fmt::format("\\x{:02x}", c) : std::string(1, char(c));
    }
    return pattern;
}

std::optional<std::string> to_pcre2(std::string_view regex) {
    // One item that both read alike. There, {,n} is a count, {n,m}+ is not possessive, and a class takes && and [].
    const std::string escape = R"(\\[pP]\{[LMNPSZC][a-z]?\}|\\x\{[0-9a-fA-F]+\}|\\[sdDrntf]|\\[^0-9A-Za-z<>])";
    Pattern items(escape + R"(|\\S|\[\^?+(?:)" + escape + R"(|(?!&&|--|~~)[^][\\])++\])" +
                      R"(|\(\?(?:i?:|[=!>]|<[=!])|\((?![?*])|\{\d+(?:,\d*)?\}(?![+?])|[^\\[({^$])",
                  "");
    Pattern escapes(R"(\\.)", "");
    constexpr const char* kSpace = R"(\t-\r\x{85}\p{Z})";  // PCRE2's own \s also takes U+180E
    std::string result;
    bool alike = true;
    items.cut(regex, [&](std::string_view item, bool known) {
        alike &= known;
        escapes.cut(item, [&](std::string_view part, bool /*is_escape*/) {
            if (part != "\\s" && part != "\\S") return void(result += part);
            result += item[0] == '[' ? kSpace : fmt::format("[{}{}]", part == "\\S" ? "^" : "", kSpace);
        });
    });
    return alike ? std::optional(result) : std::nullopt;
}

}  // namespace llmc
