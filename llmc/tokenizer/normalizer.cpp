#include "llmc/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <cstdlib>

#include "llmc/base/error.h"

namespace llmc {
namespace {

// Nothing combines with an ASCII character that follows it, so a text can be normalized a stretch at a time, without a
// fourfold copy of it all. Nothing combines with U+11A7 either, which utf8proc 2.8 drops after a Hangul syllable.
constexpr const char* kStretch = R"([\x00-\x7f]?[^\x00-\x7f\x{11a7}]++)";

// utf8proc sorts a character's marks in quadratic time.
constexpr int kMostMarks = 1000;
constexpr const char* kMark = R"([\p{M}\x{ff9e}\x{ff9f}])";

}  // namespace

Normalizer::Normalizer(NormalForm form, const std::string& origin)
    : form_(form),
      stretches_(kStretch, origin),
      too_many_marks_(fmt::format("(?<!{0}){0}{{{1}}}", kMark, kMostMarks + 1), origin) {}

std::string Normalizer::apply(std::string_view text) {
    too_many_marks_.cut(text, [](std::string_view /*part*/, bool found) {
        if (found) fail("a character has over {} combining marks; remove them, or use `gpt2tool prepare`", kMostMarks);
    });
    const auto options = utf8proc_option_t(UTF8PROC_STABLE | (form_.composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                                           (form_.compatibility ? UTF8PROC_COMPAT : 0));
    std::string result;
    stretches_.cut(text, [&](std::string_view part, bool may_change) {
        if (!may_change) return void(result += part);
        uint8_t* bytes = nullptr;
        const auto size =
            utf8proc_map(reinterpret_cast<const uint8_t*>(part.data()), ssize_t(part.size()), &bytes, options);
        const std::unique_ptr<uint8_t, void (*)(void*)> owner(bytes, free);
        if (size < 0) fail("the text cannot be normalized: {}", utf8proc_errmsg(size));
        result.append(reinterpret_cast<const char*>(bytes), size);
    });
    return result;
}

}  // namespace llmc
