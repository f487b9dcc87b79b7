// What the files beside a model's tokenizer.json say about it. gpt2tool reads them by the same rules.
#pragma once
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace llmc {

struct TokenizerSettings {
    static constexpr std::array<const char*, 4> kFileNames = {"tokenizer_config.json", "special_tokens_map.json",
                                                              "chat_template.jinja", "generation_config.json"};

    std::map<std::string, std::string> names;  // such as "eos_token", and that token's name
    std::vector<int64_t> stop_ids;
    std::string chat_template, template_path;  // empty if the model has none

    // By name, the files that say the same in another folder. Empty if the tokenizer.json is alone.
    std::map<std::string, std::string> files;

    std::string name_of(const std::string& role) const { return names.count(role) ? names.at(role) : ""; }
};

TokenizerSettings read_tokenizer_settings(const std::string& folder);

}  // namespace llmc
