// The regular expressions that cut a text into words and added tokens.
#pragma once
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;

namespace llmc {

class Pattern {
public:
    // `source` is in PCRE2's syntax. `origin` is for messages.
    Pattern(const std::string& source, std::string origin);

    bool may_match_nothing() const;

    // Calls piece(part, matched) on consecutive parts that cover the text, which is valid UTF-8.
    void cut(std::string_view text, const std::function<void(std::string_view, bool)>& piece);

private:
    [[noreturn]] void refuse(int error) const;

    std::string origin_;
    std::unique_ptr<pcre2_real_code_8, void (*)(pcre2_real_code_8*)> code_;
    std::unique_ptr<pcre2_real_match_data_8, void (*)(pcre2_real_match_data_8*)> match_;
};

// A regex that matches any of the literals, and prefers the longest.
std::string any_of(std::vector<std::string> literals);

// A regex of the `tokenizers` library, in PCRE2's syntax. Nothing if it has a construct that the two may read
// differently, such as \w, an anchor, a script's name or a nested class.
std::optional<std::string> to_pcre2(std::string_view regex);

}  // namespace llmc
