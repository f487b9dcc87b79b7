// Cuts a Jinja template into tokens, with trim_blocks and lstrip_blocks on, as transformers has them.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

namespace llmc::jinja {

struct Token {
    // A Symbol is a name, an operator or a tag's delimiter. Comments, and the white space that tags remove, are gone.
    enum class Kind : uint8_t { Text, Symbol, String, Number, End };
    Kind kind;
    std::string text;
    int line;
};

// The source has "\n" line ends. The last token is an End.
std::vector<Token> tokens_of(std::string_view source);

}  // namespace llmc::jinja
