#include "llmc/tokenizer/tokenizer.h"

#include <algorithm>
#include <cmath>

#include "llmc/base/error.h"

namespace llmc {
namespace {

std::optional<std::string> tokenizer_in(const std::string& folder) {
    for (const char* name : {Tokenizer::kBinName, Tokenizer::kJsonName}) {
        if (exists(folder + "/" + name)) return folder + "/" + name;
    }
    return std::nullopt;
}

std::string find_in(const std::vector<std::string>& folders) {
    for (const std::string& folder : folders) {
        if (const auto path = tokenizer_in(folder)) return *path;
    }
    fail("there is no {} or {} beside the model, beside the data or here, and no --tokenizer", Tokenizer::kBinName,
         Tokenizer::kJsonName);
}

}  // namespace

Tokenizer::Tokenizer(const std::string& named_path, const std::vector<std::string>& folders, int64_t V,
                     bool special_tokens)
    : special_tokens_(special_tokens) {
    constexpr int32_t kGpt2EndOfText = 50256;
    vocabulary_->end_of_text = std::min(kGpt2EndOfText, int32_t(V - 1));
    if (!named_path.empty()) {
        load(is_folder(named_path) ? tokenizer_in(named_path).value_or(named_path + "/" + kJsonName) : named_path, V);
    } else if (V == kByteVocabulary) {
        vocabulary_->bytes_only = true;
        for (int byte = 0; byte < end_of_text(); byte++) vocabulary_->tokens.emplace_back(1, char(byte));
        vocabulary_->tokens.emplace_back("<|endoftext|>");
        vocabulary_->roles.resize(V);
        vocabulary_->roles.back() = Vocabulary::Role::Special;
    } else {
        try {
            load(find_in(folders), V);
        } catch (const Error& error) {
            why_ids_only_ = error.what();
        }
    }
}

void Tokenizer::load(const std::string& path, int64_t V, bool with_settings) {
    const File file = File::open_to_read(path);
    const bool is_json = ends_with(path, ".json") || starts_with(file.read_prefix(1), "{");
    TokenizerSettings settings;
    if (with_settings && file_name_of(path) == kJsonName) settings = read_tokenizer_settings(folder_of(path));
    Vocabulary vocabulary = is_json ? read_json_vocabulary(file, settings) : read_bin_vocabulary(file);
    if (int64_t(vocabulary.tokens.size()) > V) {
        fail("'{}' has {} tokens, and the model's vocabulary is {}; give --tokenizer this model's own", path,
             vocabulary.tokens.size(), V);
    }
    *vocabulary_ = std::move(vocabulary);
    path_ = path;
    settings_ = std::move(settings);
    files_ = settings_.files;
    files_[is_json ? kJsonName : kBinName] = file.read_prefix(file.size());
}

void Tokenizer::take_text_as_it_is() {
    if (!settings_.files.empty()) load(std::string(path_), INT64_MAX, false);
    vocabulary_->text_as_it_is = true;
}

std::vector<std::string> Tokenizer::file_names() {
    std::vector<std::string> names{kBinName, kJsonName};
    names.insert(names.end(), TokenizerSettings::kFileNames.begin(), TokenizerSettings::kFileNames.end());
    return names;
}

std::string Tokenizer::decode(int32_t token) const {
    const bool known = size_t(token) < size() && !vocabulary_->tokens[token].empty();
    return known ? vocabulary_->tokens[token] : std::to_string(token) + " ";
}

double Tokenizer::bytes_in(int32_t token) const {
    if (size_t(token) >= size() || vocabulary_->tokens[token].empty()) return NAN;
    const bool special = token == end_of_text() || vocabulary_->roles[token] == Vocabulary::Role::Special;
    return special ? 0 : double(vocabulary_->tokens[token].size());
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, const std::string& what, bool at_start) {
    if (text.empty()) return {};
    if (!why_ids_only_.empty()) {
        fail(
            "{} is plain text, and needs the model's tokenizer: {}. `gpt2tool import` fetches a model's; a byte-level "
            "model such as -e gpt2:l4,c128,h4,t256,v257 needs none",
            what, why_ids_only_);
    }
    if (!encoder_) encoder_ = std::make_unique<Encoder>(*vocabulary_, describe(), special_tokens_);
    try {
        return encoder_->encode(text, at_start);
    } catch (const Error& error) {
        fail("{}: {}", what, error.what());
    }
}

std::vector<int32_t> Tokenizer::encode_prompt(std::string_view text, const std::string& what, bool marked) {
    std::vector<int32_t> ids = encode(text, what);
    // A chat model that has no BOS is tuned on prompts as its own tokenizer gives them.
    const std::string eos = settings_.name_of("eos_token");
    const bool is_chat_model = !settings_.chat_template.empty() && !eos.empty() && eos != decode(end_of_text());
    if (ids.empty() || ((vocabulary_->bos || (marked && !is_chat_model)) && ids[0] != document_start()))
        ids.insert(ids.begin(), document_start());
    return ids;
}

int64_t Tokenizer::count_spelled_end_of_text(std::string_view text) const {
    const std::string name = decode(end_of_text());
    int64_t count = 0;
    for (size_t at = 0; !special_tokens_ && (at = text.find(name, at)) != std::string::npos; at += name.size()) count++;
    return count;
}

void Tokenizer::warn_of_spelled_end_of_text(int64_t count, const std::string& what) const {
    if (count == 0) return;
    notice("{} has '{}' {} time{}, as ordinary text; --special-tokens makes it the end-of-text token", what,
           decode(end_of_text()), count, count == 1 ? "" : "s");
}

}  // namespace llmc
