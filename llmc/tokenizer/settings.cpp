#include "llmc/tokenizer/settings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "llmc/base/error.h"
#include "llmc/base/text.h"

namespace llmc {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMostBytes = 16 << 20;
constexpr int kDeepestSetting = 32;

std::string read_small(const std::string& path) {
    const File file = File::open_to_read(path);
    if (file.size() > kMostBytes) fail("'{}' is over the limit of 16 MiB; check that it is the model's own", path);
    return read_text(file);
}

Json object_in(const std::string& text, const std::string& path) {
    const auto shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
        return depth < kDeepestSetting;
    };
    Json object = Json::parse(text, shallow, false);
    if (!object.is_object()) fail("'{}' does not hold a JSON object; copy or download it again", path);
    return object;
}

void add_stop_ids(TokenizerSettings& settings, const Json& value) {
    for (const Json& id : value) {  // a number is its own only element
        if (id.is_number_integer()) settings.stop_ids.push_back(id);
    }
}

// Of several named templates, transformers takes this one for a chat without tools.
std::string default_among(const Json& templates) {
    if (templates.is_string()) return templates;
    for (const Json& named : templates) {
        if (named.is_object() && named.value("name", Json()) == "default" &&
            named.value("template", Json()).is_string())
            return named["template"];
    }
    return "";
}

}  // namespace

TokenizerSettings read_tokenizer_settings(const std::string& folder) {
    const auto [config_name, names_name, template_name, generation_name] = TokenizerSettings::kFileNames;
    TokenizerSettings settings;
    const auto path_of = [&](const char* name) { return folder + "/" + name; };
    for (const char* name : TokenizerSettings::kFileNames) {
        if (exists(path_of(name))) settings.files[name] = read_small(path_of(name));
    }
    const auto object = [&](const char* name) {
        return settings.files.count(name) ? object_in(settings.files[name], path_of(name)) : Json::object();
    };

    Json config = object(config_name);
    for (const Json& source : {config, object(names_name)}) {
        for (const char* role : {"bos_token", "eos_token", "pad_token", "unk_token"}) {
            Json token = source.value(role, Json());
            if (token.is_object()) token = token.value("content", Json());
            if (token.is_string()) settings.names.emplace(role, token);
        }
    }
    const bool has_own_file = settings.files.count(template_name) > 0;
    settings.template_path = path_of(has_own_file ? template_name : config_name);
    settings.chat_template = has_own_file ? settings.files[template_name] : default_among(config["chat_template"]);

    Json generation = object(generation_name);
    add_stop_ids(settings, generation["eos_token_id"]);
    // A config.json describes weights, so its stop tokens travel in the other file.
    if (const std::string path = path_of("config.json"); exists(path)) {
        add_stop_ids(settings, object_in(read_small(path), path)["eos_token_id"]);
        generation["eos_token_id"] = settings.stop_ids;
        settings.files[generation_name] = generation.dump(2) + "\n";
    }
    return settings;
}

}  // namespace llmc
