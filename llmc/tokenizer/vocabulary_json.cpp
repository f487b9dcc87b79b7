#include <algorithm>
#include <nlohmann/json.hpp>

#include "llmc/base/error.h"
#include "llmc/base/text.h"
#include "llmc/tokenizer/vocabulary.h"

namespace llmc {
namespace {

using Json = nlohmann::json;
using Role = Vocabulary::Role;

constexpr int64_t kMostJsonBytes = int64_t{256} << 20, kMostTokens = 1 << 20;
constexpr int kDeepestJson = 32;
constexpr const char* kEndOfTextNames[] = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"};

// A byte-level vocabulary writes each byte as one character: a visible Latin-1 byte as itself, the others from U+0100
// on. An entry with any other character is one that no text can reach.
std::optional<std::string> to_bytes(const std::string& spelled) {
    std::string bytes;
    for (size_t at = 0; at < spelled.size(); at++) {
        int code = static_cast<unsigned char>(spelled[at]);
        if (code >= 0xe0) return std::nullopt;
        if (code >= 0x80) code = (code & 0x1f) << 6 | (spelled[++at] & 0x3f);
        const int hidden = code - 0x100;  // the bytes 0 to 32, 127 to 160, and 173
        if (hidden > 67 || code <= 32 || (code >= 127 && code <= 160) || code == 173) return std::nullopt;
        if (hidden >= 0) code = hidden <= 32 ? hidden : (hidden < 67 ? hidden - 33 + 127 : 173);
        bytes += char(code);
    }
    return bytes;
}

const Json& member(const Json& object, const char* key) {
    static const Json absent;
    return object.contains(key) ? object.at(key) : absent;
}

void set_token(Vocabulary& v, const Json& id_value, const std::string& bytes, Role role) {
    const auto id = id_value.is_number_integer() ? id_value.get<int64_t>() : -1;
    if (id < 0 || id >= kMostTokens) throw std::out_of_range(fmt::format("the token id {}", id_value.dump()));
    v.tokens.resize(std::max<size_t>(v.tokens.size(), id + 1));
    v.roles.resize(v.tokens.size());
    v.tokens[id] = bytes;
    v.roles[id] = role;
}

void read_model(Vocabulary& v, const Json& model) {
    const Json& ids = model.at("vocab");
    for (const auto& entry : ids.items()) {
        const std::optional<std::string> bytes = to_bytes(entry.key());
        set_token(v, entry.value(), bytes.value_or(entry.key()), Role::Ordinary);
        v.pieces.resize(v.tokens.size());
        v.pieces[entry.value().get<size_t>()] = bytes.value_or("");
    }
    v.merges.emplace();
    for (const Json& merge : model.at("merges")) {
        std::string left = merge.is_string() ? merge : merge.at(0), right;
        if (merge.is_string()) {
            right = left.substr(left.find(' ') + 1);
            left.erase(left.find(' '));
        } else {
            right = merge.at(1);
        }
        const Vocabulary::Merge pair{ids.at(left), ids.at(right)};
        if (!v.pieces[pair.first].empty() && !v.pieces[pair.second].empty()) v.merges->push_back(pair);
    }
    v.whole_words_first = member(model, "ignore_merges") == true;
    for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
        if (member(model, affix).is_string() && !member(model, affix).get<std::string>().empty())
            v.cannot_encode = affix;
    }
}

// Returns whether the pre-tokenizer includes a ByteLevel step.
bool read_pre_tokenizer(Vocabulary& v, const Json& step) {
    const Json& type = member(step, "type");
    bool byte_level = type == "ByteLevel";
    if (type == "Sequence") {
        for (const Json& inner : step.at("pretokenizers")) {
            // Such a step would see the characters that stand for the bytes, and not the text.
            if (byte_level) v.cannot_encode = "a pre-tokenizer after ByteLevel";
            byte_level |= read_pre_tokenizer(v, inner);
        }
    } else if (byte_level) {
        v.prefix_space = member(step, "add_prefix_space") == true;
        if (v.prefix_space && !v.patterns.empty()) v.cannot_encode = "add_prefix_space after another split";
        if (member(step, "use_regex") != false) v.patterns.emplace_back(kGpt2Pattern);
    } else if (type == "Digits") {
        v.patterns.emplace_back(member(step, "individual_digits") == true ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "Split" && step.at("pattern").contains("Regex") &&
               step.value("behavior", "Isolated") == "Isolated") {
        const Json& regex = step.at("pattern").at("Regex");
        const Json& source = regex.is_object() ? regex.at("pattern") : regex;
        const std::optional<std::string> pattern = to_pcre2(source.get<std::string>());
        if (!pattern) v.cannot_encode = fmt::format("the regex {:.200}", source.dump(-1, ' ', true));
        v.patterns.push_back(pattern.value_or(""));
    } else if (!step.is_null()) {
        v.cannot_encode = "the pre-tokenizer " + type.dump();
    }
    return byte_level;
}

void read_normalizer(Vocabulary& v, const Json& step) {
    const Json& type = member(step, "type");
    if (type == "Sequence") {
        for (const Json& inner : step.at("normalizers")) read_normalizer(v, inner);
    } else if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
        const bool compatibility = type == "NFKC" || type == "NFKD" || (v.normal_form && v.normal_form->compatibility);
        v.normal_form = NormalForm{type == "NFC" || type == "NFKC", compatibility};
    } else if (!step.is_null()) {
        v.cannot_encode = "the normalizer " + type.dump();
    }
}

void read_added_tokens(Vocabulary& v, const Json& added_tokens, const Json& model_ids) {
    auto next_id = int64_t(model_ids.size());
    for (const Json& added : added_tokens) {
        const bool special = member(added, "special") == true;
        const std::string name = added.at("content");
        set_token(v, added.at("id"), name, special ? Role::Special : Role::Literal);
        const int32_t id = added.at("id");
        if (member(added, "normalized") == true) v.normalized_tokens.insert(id);

        std::string& unsupported = special ? v.cannot_encode_special : v.cannot_encode;
        for (const char* option : {"lstrip", "rstrip", "single_word"}) {
            if (member(added, option) == true) unsupported = fmt::format("added tokens with {}", option);
        }
        // `tokenizers` numbers the added tokens itself, whatever the file says.
        const int64_t their_id = model_ids.value(name, next_id);
        next_id = std::max(next_id, their_id + 1);
        if (their_id != id) unsupported = fmt::format("the id {} for an added token whose turn is {}", id, their_id);
    }
}

// The same choice as gpt2tool's, so that shards and plain text agree. It marks the token that a model declares.
void choose_end_of_text(Vocabulary& v, const Json& added_tokens) {
    for (const Json& added : added_tokens) {
        if (member(added, "end_of_text") != true) continue;
        v.end_of_text = added.at("id");
        return;
    }
    for (const char* name : kEndOfTextNames) {
        for (size_t id = 0; id < v.tokens.size(); id++) {
            v.end_of_text = int32_t(id);
            if (v.roles[id] == Role::Special && v.tokens[id] == name) return;
        }
    }
    v.end_of_text = int32_t(std::find(v.tokens.begin(), v.tokens.end(), kEndOfTextNames[0]) - v.tokens.begin());
    set_token(v, v.end_of_text, kEndOfTextNames[0], Role::Special);
}

Vocabulary read_vocabulary(const Json& root) {
    Vocabulary v;
    const Json& model = root.at("model");
    const bool byte_level = read_pre_tokenizer(v, member(root, "pre_tokenizer")) || member(model, "byte_level") == true;
    if (!byte_level || !model.contains("merges")) throw std::invalid_argument("it is another kind of tokenizer");
    read_model(v, model);
    read_normalizer(v, member(root, "normalizer"));
    if (const Json& step = member(root, "piece_normalizer"); member(step, "type") == "PrefixSpace") {
        v.prefix_space = true;
    } else if (!step.is_null()) {
        v.cannot_encode = "the piece normalizer " + member(step, "type").dump();
    }
    read_added_tokens(v, member(root, "added_tokens"), model.at("vocab"));
    choose_end_of_text(v, member(root, "added_tokens"));
    return v;
}

}  // namespace

Vocabulary read_json_vocabulary(const File& file) {
    try {
        if (file.size() > kMostJsonBytes) throw std::length_error("it is over 256 MiB");
        return read_vocabulary(
            Json::parse(read_text(file), [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
                if (depth > kDeepestJson) throw std::length_error("it is nested too deeply");
                return true;
            }));
    } catch (const Error&) {
        throw;
    } catch (const std::exception& cause) {
        fail("'{}' is not a byte-level BPE tokenizer.json ({:.200}); check that it is the model's own", file.path(),
             cause.what());
    }
}

}  // namespace llmc
