#include "llmc/base/text.h"

#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>

#include "llmc/base/error.h"

namespace llmc {
namespace {

using namespace std::string_view_literals;

// iconv takes the byte order from the mark, but must be told the width.
const char* encoding_of(std::string_view bytes) {
    if (starts_with(bytes, "\xff\xfe\0\0"sv) || starts_with(bytes, "\0\0\xfe\xff"sv)) return "UTF-32";
    return starts_with(bytes, "\xff\xfe") || starts_with(bytes, "\xfe\xff") ? "UTF-16" : "UTF-8";
}

void unify_line_ends(std::string& text) {
    size_t kept = 0;
    for (size_t i = 0; i < text.size(); i++) {
        if (text[i] == '\r' && text[i + 1] == '\n') continue;
        text[kept++] = text[i] == '\r' ? '\n' : text[i];
    }
    text.resize(kept);
}

}  // namespace

int utf8_length(std::string_view text) {
    // A character is incomplete if the lowest or the highest continuation bytes would complete it.
    for (const uint8_t filler : {uint8_t{0x80}, uint8_t{0xbf}}) {
        uint8_t bytes[4] = {filler, filler, filler, filler};
        text.copy(reinterpret_cast<char*>(bytes), sizeof bytes);
        int32_t character = 0;
        const auto length = int(utf8proc_iterate(bytes, sizeof bytes, &character));
        if (length > 0) return size_t(length) <= text.size() ? length : 0;
    }
    return -1;
}

std::string clean_text(std::string bytes, const std::string& name) {
    const char* encoding = encoding_of(bytes);
    std::string text(encoding == "UTF-8"sv ? bytes.size() : bytes.size() * 3 / 2, '\0');
    char *in = bytes.data(), *out = text.data();
    size_t in_left = bytes.size(), out_left = text.size();
    iconv_t converter = iconv_open("UTF-8", encoding);
    if (reinterpret_cast<intptr_t>(converter) != -1) {
        iconv(converter, &in, &in_left, &out, &out_left);  // stops at the first invalid character
        iconv_close(converter);
    }
    text.resize(text.size() - out_left);
    if (encoding == "UTF-8"sv && starts_with(text, "\ufeff")) text.erase(0, 3);
    unify_line_ends(text);

    const auto zero = std::find(text.begin(), text.end(), '\0');
    if (zero == text.end() && in_left == 0) return text;
    const int64_t line = 1 + std::count(text.begin(), zero, '\n');
    if (zero != text.end()) {
        fail("'{}' has a zero byte on line {}, so it is binary, or UTF-16 without a byte-order mark; save it as UTF-8",
             name, line);
    }
    if (encoding != "UTF-8"sv) {
        fail("'{}' is marked as {} and cannot be read as that at byte {}; save it as UTF-8", name, encoding,
             bytes.size() - in_left);
    }
    fail(
        "'{}' is not UTF-8: line {} has the byte 0x{:02x}; save it as UTF-8, for example with "
        "`iconv -f WINDOWS-1252 -t UTF-8`, or drop such bytes with `iconv -c -f UTF-8 -t UTF-8`",
        name, line, static_cast<unsigned char>(*in));
}

}  // namespace llmc
