// It lies in this folder because the folder is compiled as one unit, which already pays for nlohmann/json.
#pragma once
#include <string>

namespace llmc {

// The text in quotes, as JSON writes it. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(const std::string& text);

}  // namespace llmc
