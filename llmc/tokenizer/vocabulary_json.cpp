#include <algorithm>
#include <nlohmann/json.hpp>

#include "llmc/base/error.h"
#include "llmc/base/text.h"
#include "llmc/tokenizer/vocabulary.h"

namespace llmc {
namespace {

using Json = nlohmann::json;
using Role = Vocabulary::Role;
using Prefix = Vocabulary::Prefix;

constexpr int64_t kMostJsonBytes = int64_t{256} << 20, kMostTokens = 1 << 20;
constexpr int kDeepestJson = 32;
constexpr const char* kSpaceMark = "\u2581";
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

// A space that is not written as the mark is one that no text can reach.
std::optional<std::string> to_characters(const std::string& spelled) {
    return spelled.find(' ') == std::string::npos ? std::optional(with_plain_spaces(spelled)) : std::nullopt;
}

void read_byte_fallback(Vocabulary& v, const Json& ids) {
    for (int byte = 0; byte < 256; byte++) {
        const int32_t id = v.byte_fallback.emplace_back(ids.value(fmt::format("<0x{:02X}>", byte), -1));
        if (id >= 0) v.tokens[id] = std::string(1, char(byte));
    }
}

// Such a tokenizer takes a whole text as one word. If no token goes on from a word into a space, cutting there changes
// nothing, and lets the encoder remember words.
void cut_between_words(Vocabulary& v) {
    const auto crosses = [](const std::string& piece) {
        return piece.find(' ', piece.find_first_not_of(' ')) != std::string::npos;
    };
    if (!v.whole_words_first && std::none_of(v.pieces.begin(), v.pieces.end(), crosses))
        v.patterns.emplace_back(" *+[^ ]++| ++");
}

void read_model(Vocabulary& v, const Json& model, bool byte_level) {
    const Json& ids = model.at("vocab");
    for (const auto& entry : ids.items()) {
        const std::optional<std::string> bytes = byte_level ? to_bytes(entry.key()) : to_characters(entry.key());
        set_token(v, entry.value(), bytes.value_or(entry.key()), Role::Ordinary);
        v.pieces.resize(v.tokens.size());
        v.pieces[entry.value().get<size_t>()] = bytes.value_or("");
    }
    if (!byte_level) read_byte_fallback(v, ids);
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

void mark_spaces(Vocabulary& v, const Json& scheme) {
    v.prefix_space = scheme == "never" ? Prefix::Never : (scheme == "first" ? Prefix::First : Prefix::Always);
    v.splits_mark_spaces = true;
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
        const bool adds_space = member(step, "add_prefix_space") == true;
        if (adds_space) v.prefix_space = Prefix::Always;
        if (adds_space && !v.patterns.empty()) v.cannot_encode = "add_prefix_space after another split";
        if (member(step, "use_regex") != false) v.patterns.emplace_back(kGpt2Pattern);
    } else if (type == "Metaspace" && member(step, "replacement") == kSpaceMark && v.patterns.empty() &&
               !v.splits_mark_spaces) {
        mark_spaces(v, member(step, "add_prefix_space") == false ? Json("never") : member(step, "prepend_scheme"));
        if (member(step, "split") != false) v.patterns.emplace_back(" [^ ]*+");
    } else if (type == "Digits") {
        v.patterns.emplace_back(member(step, "individual_digits") == true ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "Split" && step.at("pattern").contains("Regex") &&
               step.value("behavior", "Isolated") == "Isolated") {
        const Json& regex = step.at("pattern").at("Regex");
        const Json& source = regex.is_object() ? regex.at("pattern") : regex;
        const std::optional<std::string> pattern =
            v.splits_mark_spaces || v.normalizer_marks_spaces ? std::nullopt : to_pcre2(source.get<std::string>());
        if (!pattern) v.cannot_encode = fmt::format("the regex {:.200}", source.dump(-1, ' ', true));
        v.patterns.push_back(pattern.value_or(""));
    } else if (!step.is_null()) {
        v.cannot_encode = "the pre-tokenizer " + type.dump();
    }
    return byte_level;
}

// Release 1.0 of `tokenizers` saves here what earlier ones did in the pre-tokenizer.
void read_piece_normalizer(Vocabulary& v, const Json& step) {
    const Json& type = member(step, "type");
    if (type == "PrefixSpace") {
        v.prefix_space = Prefix::Always;
    } else if (type == "Metaspace" && member(step, "replacement") == kSpaceMark &&
               member(step, "whitespace_match") == "only_space") {
        mark_spaces(v, member(step, "prepend"));
    } else if (!step.is_null()) {
        v.cannot_encode = "the piece normalizer " + type.dump();
    }
}

void read_normalizer(Vocabulary& v, const Json& step) {
    const Json& type = member(step, "type");
    if (type == "Sequence") {
        for (const Json& inner : step.at("normalizers")) read_normalizer(v, inner);
    } else if (type == "Prepend" && member(step, "prepend") == kSpaceMark && !v.normalizer_adds_space) {
        v.normalizer_adds_space = true;
    } else if (type == "Replace" && member(member(step, "pattern"), "String") == " " &&
               member(step, "content") == kSpaceMark) {
        v.normalizer_marks_spaces = true;
    } else if ((type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") && !v.normalizer_marks_spaces) {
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
            if (member(added, option) != true) continue;
            unsupported = fmt::format("added tokens with {}", option);
            v.affects_neighbours.insert(id);
        }
        if (v.normalizer_adds_space && v.normalized_tokens.count(id)) v.affects_neighbours.insert(id);
        // `tokenizers` numbers the added tokens itself, whatever the file says.
        const int64_t their_id = model_ids.value(name, next_id);
        next_id = std::max(next_id, their_id + 1);
        if (their_id != id) unsupported = fmt::format("the id {} for an added token whose turn is {}", id, their_id);
    }
}

std::optional<int32_t> id_of(const Vocabulary& v, const std::string& name, bool must_be_special = false) {
    for (auto id = int32_t(v.tokens.size()) - 1; id >= 0 && !name.empty(); id--) {
        if (v.tokens[id] == name && (!must_be_special || v.roles[id] == Role::Special)) return id;
    }
    return std::nullopt;
}

// The model's word counts first. A config often keeps GPT-2's id by mistake, so an ordinary token's is ignored.
std::vector<int32_t> declared_stops(const Vocabulary& v, const TokenizerSettings& settings) {
    std::vector<int32_t> stops;
    for (const int64_t id : settings.stop_ids) {
        if (id < 0 || id >= int64_t(v.tokens.size())) continue;
        if (v.roles[id] == Role::Special ||
            std::count(std::begin(kEndOfTextNames), std::end(kEndOfTextNames), v.tokens[id]))
            stops.push_back(int32_t(id));
    }
    if (const auto named = id_of(v, settings.name_of("eos_token")))
        stops.insert(std::count(stops.begin(), stops.end(), *named) ? stops.begin() : stops.end(), *named);
    return stops;
}

// The same choice as gpt2tool's, so that shards and plain text agree. It marks the token that a model declares. What a
// chat model declares is the end of a turn, which never stood between its documents.
void choose_end_of_text(Vocabulary& v, const Json& added_tokens, const TokenizerSettings& settings) {
    const std::vector<int32_t> stops = declared_stops(v, settings);
    v.stops.insert(stops.begin(), stops.end());
    std::optional<int32_t> choice;
    for (const char* name : kEndOfTextNames) choice = choice ? choice : id_of(v, name, true);
    if (!stops.empty() && (!choice || settings.chat_template.empty())) choice = stops[0];
    for (const Json& added : added_tokens) {
        if (member(added, "end_of_text") == true) choice = added.at("id").get<int32_t>();
    }
    if (choice) {
        v.end_of_text = *choice;
        v.roles[*choice] = Role::Special;
        return;
    }
    v.end_of_text = int32_t(std::find(v.tokens.begin(), v.tokens.end(), kEndOfTextNames[0]) - v.tokens.begin());
    set_token(v, v.end_of_text, kEndOfTextNames[0], Role::Special);
}

std::optional<int32_t> bos_of(const Vocabulary& v, const Json& processor) {
    for (const Json& inner : member(processor, "processors")) {
        if (const auto bos = bos_of(v, inner)) return bos;
    }
    if (const Json& cls = member(processor, "cls"); cls.is_array()) return id_of(v, cls.at(0), true);
    const Json& single = member(processor, "single");
    const Json& first = single.empty() ? single : single.front();
    const Json &name = member(member(first, "SpecialToken"), "id"), &ids = member(first, "ids");  // since release 1.0
    if (name.is_string()) return id_of(v, name, true);
    return ids.size() == 1 ? id_of(v, v.tokens.at(ids.at(0)), true) : std::nullopt;
}

Vocabulary read_vocabulary(const Json& root, const TokenizerSettings& settings) {
    Vocabulary v;
    const Json& model = root.at("model");
    read_normalizer(v, member(root, "normalizer"));
    read_piece_normalizer(v, member(root, "piece_normalizer"));
    const bool byte_level = read_pre_tokenizer(v, member(root, "pre_tokenizer")) || member(model, "byte_level") == true;
    if (!(byte_level || member(model, "byte_fallback") == true) || !model.contains("merges"))
        throw std::invalid_argument("it is another kind of tokenizer");
    read_model(v, model, byte_level);
    if (!byte_level) cut_between_words(v);
    const bool marks_spaces = v.normalizer_marks_spaces || v.splits_mark_spaces;
    if (byte_level ? marks_spaces || v.normalizer_adds_space : !marks_spaces)
        v.cannot_encode =
            byte_level ? "U+2581 for a space, with ByteLevel" : "byte_fallback without U+2581 for a space";
    read_added_tokens(v, member(root, "added_tokens"), model.at("vocab"));
    choose_end_of_text(v, member(root, "added_tokens"), settings);
    // A tokenizer.json that is alone belongs to no model, and its texts open with the end of text.
    if (!settings.files.empty()) v.bos = bos_of(v, member(root, "post_processor"));
    return v;
}

}  // namespace

std::string with_plain_spaces(std::string_view text) {
    constexpr std::string_view kMark = kSpaceMark;
    std::string result;
    for (size_t at = 0; (at = text.find(kMark)) != std::string::npos; text.remove_prefix(at + kMark.size()))
        (result += text.substr(0, at)) += ' ';
    return result += text;
}

Vocabulary read_json_vocabulary(const File& file, const TokenizerSettings& settings) {
    try {
        if (file.size() > kMostJsonBytes) throw std::length_error("it is over 256 MiB");
        return read_vocabulary(Json::parse(read_text(file),
                                           [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
                                               if (depth > kDeepestJson)
                                                   throw std::length_error("it is nested too deeply");
                                               return true;
                                           }),
                               settings);
    } catch (const Error&) {
        throw;
    } catch (const std::exception& cause) {
        fail("'{}' is not a byte-level BPE or byte-fallback tokenizer.json ({:.200}); check that it is the model's own",
             file.path(), cause.what());
    }
}

}  // namespace llmc
