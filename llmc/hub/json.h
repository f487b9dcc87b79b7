#pragma once
#include <nlohmann/json.hpp>

#include "llmc/base/error.h"

namespace llmc {

// `text` must be a JSON object. `path` is for messages.
inline nlohmann::json parse_json_object(const std::string& text, const std::string& path) {
    const auto shallow = [&](int depth, nlohmann::json::parse_event_t /*event*/, const nlohmann::json& /*value*/) {
        if (depth > 32) fail("'{}' nests its JSON more than 32 deep; download it again", path);
        return true;
    };
    nlohmann::json json = nlohmann::json::parse(text, shallow, /*allow_exceptions=*/false);
    if (!json.is_object()) fail("'{}' does not hold a valid JSON object where one should be; download it again", path);
    return json;
}

}  // namespace llmc
