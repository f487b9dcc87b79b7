// Text files as people save them.
#pragma once
#include <string>
#include <string_view>

#include "llmc/base/file.h"

namespace llmc {

// The file as UTF-8, without a byte-order mark and with "\n" line ends. UTF-16 and UTF-32 are known by their mark.
std::string read_text(const File& file);
std::string clean_text(std::string text, const std::string& name);

// The bytes in the UTF-8 character that opens `text`: 0 if it is cut short, -1 if it is not valid.
int utf8_length(std::string_view text);

}  // namespace llmc
