#include "llmc/params/shape.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/base/numeric.h"

namespace llmc {
namespace {

constexpr int64_t kVocabularyPadding = 128;

constexpr std::pair<const char*, int64_t ModelShape::*> kSizeKeys[] = {{"l", &ModelShape::layers},
                                                                       {"c", &ModelShape::channels},
                                                                       {"h", &ModelShape::heads},
                                                                       {"t", &ModelShape::context},
                                                                       {"v", &ModelShape::vocabulary}};

// Sets what the parts after the colon say, and returns their keys. `bad` is called with one that is not a new key and a
// number.
template <class Bad>
std::set<std::string> read_parts(ModelShape& shape, const std::string& text, Bad bad) {
    std::set<std::string> seen;
    for (size_t end = text.find(':'); end < text.size();) {
        const size_t begin = end + 1;
        end = std::min(text.find(',', begin), text.size());
        const std::string part = text.substr(begin, end - begin),
                          key = part.substr(0, part.find_first_of("-0123456789"));
        const char* last = part.data() + part.size();
        double value = 0;
        const auto [stop, error] = std::from_chars(part.data() + key.size(), last, value);
        if (key.empty() || error != std::errc() || stop != last || !(std::abs(value) <= INT32_MAX) ||
            !seen.insert(key).second)
            bad(part);
        const auto* size = std::find_if(std::begin(kSizeKeys), std::end(kSizeKeys),
                                        [&](const auto& each) { return key == each.first; });
        if (size == std::end(kSizeKeys))
            shape.settings[key] = value;
        else if (double(shape.*size->second = int64_t(value)) != value)
            bad(part);
    }
    return seen;
}

ModelShape parse_written_out(const std::string& text, const ModelShape& kin, const Shapes& shapes) {
    const auto bad = [&](const std::string& part) {
        std::string keys = "l, c, h, t, v";
        for (const std::string& key : shapes.settings) keys += ", " + key;
        fail_usage("-e {}: '{}' is repeated, or is not one of {} with a number; write it like {}", text, part, keys,
                   shapes.example);
    };
    ModelShape shape{0, 0, 0, kin.context, kin.vocabulary, 0, kin.family};
    const std::set<std::string> seen = read_parts(shape, text, bad);
    for (const auto& [key, value] : shape.settings) {
        if (std::count(shapes.settings.begin(), shapes.settings.end(), key) == 0) bad(fmt::format("{}{}", key, value));
    }
    for (const char* required : {"l", "c", "h"}) {
        if (seen.count(required) == 0)
            fail_usage("-e {}: '{}' is missing; write it like {}", text, required, shapes.example);
    }
    shape.padded_vocabulary = round_up(shape.vocabulary, kVocabularyPadding);
    if (const auto problem = shape.problem()) fail_usage("-e {}: {}", text, *problem);
    return shape;
}

}  // namespace

std::string ModelShape::descriptor() const {
    std::string text = family + (variant.empty() ? "" : "+" + variant) + ":";
    for (const auto& [key, size] : kSizeKeys) text += fmt::format("{}{},", key, this->*size);
    for (const auto& [key, value] : settings) text += fmt::format("{}{},", key, value);
    text.pop_back();
    return text;
}

void ModelShape::read_descriptor(const std::string& text) {
    const auto bad = [&](const std::string& /*part*/) { fail("'{:.200}' is not a model's descriptor", text); };
    const std::string name = text.substr(0, text.find(':'));
    family = name.substr(0, name.find('+'));
    variant = name.substr(std::min(family.size() + 1, name.size()));
    read_parts(*this, text, bad);
    if (descriptor() != text) bad(text);
}

std::optional<std::string> ModelShape::problem() const {
    const std::tuple<const char*, int64_t, int64_t, int64_t> limits[] = {
        {"number of layers", layers, 1, kMaxLayers},
        {"number of channels", channels, 8, kMaxChannels},
        {"number of heads", heads, 1, channels},
        {"context length", context, 2, kMaxContext},
        {"vocabulary", vocabulary, 2, kMaxVocabulary},
        {"padded vocabulary", padded_vocabulary, vocabulary, kMaxVocabulary}};
    for (const auto& [name, value, least, most] : limits) {
        if (value < least || value > most)
            return fmt::format("the {} is {}, and must be from {} to {}", name, value, least, most);
    }
    for (const auto& [key, value] : settings) {
        if (value < 0) return fmt::format("the setting {} is {}, and must not be negative", key, value);
    }
    if (key_heads() < 1 || heads % key_heads() != 0)
        return fmt::format("{} key heads do not divide {} heads", key_heads(), heads);
    const bool stated = settings.count("d") != 0;
    if (stated ? channels % 8 != 0 : channels % heads != 0)
        return stated ? fmt::format("the {} channels are no multiple of 8", channels)
                      : fmt::format("{} heads do not divide {} channels", heads, channels);
    if (head_size() > 0 && head_size() % 8 == 0 && head_size() <= kMaxHeadSize) return std::nullopt;
    return fmt::format("the head size is {}{}, and must be a multiple of 8 up to {}",
                       stated ? "" : fmt::format("{} / {} = ", channels, heads), head_size(), kMaxHeadSize);
}

ModelShape described(const std::string& descriptor) {
    ModelShape shape;
    shape.family = descriptor.substr(0, descriptor.find(':'));
    read_parts(shape, descriptor, [&](const std::string& part) { fail("'{}' in {} is no setting", part, descriptor); });
    shape.padded_vocabulary = round_up(shape.vocabulary, kVocabularyPadding);
    return shape;
}

bool Recipe::is_named_by(const std::string& descriptor) const {
    return starts_with(descriptor, std::string(name) + ":");
}

const ModelShape* Shapes::first_of(const std::string& family) const {
    const auto found =
        std::find_if(names.begin(), names.end(), [&](const auto& name) { return name.second.family == family; });
    return found == names.end() ? nullptr : &found->second;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the first loop changes the copy
ModelShape parse_descriptor(const std::string& text, Shapes shapes, int64_t vocabulary) {
    for (auto& [name, shape] : shapes.names) {
        if (vocabulary > 0) shape.padded_vocabulary = round_up(shape.vocabulary = vocabulary, kVocabularyPadding);
    }
    if (text == "gpt3:c5140")  // llm.c lists it, and cannot run it either
        fail_usage("-e gpt3:c5140: heads of 128 do not divide 5140 channels; use -e gpt2:l40,c5120,h40,t2048");
    const bool prefixed_name = starts_with(text, "gpt2:d");
    std::string all_names;
    for (const auto& [name, shape] : shapes.names) {
        if (name == text || (prefixed_name && "gpt2:" + name == text)) return shape;
        all_names += name + " ";
    }
    if (shapes.recipe && shapes.recipe->is_named_by(text) && text.find(',') != std::string::npos) {
        const auto first = std::find_if(shapes.names.begin(), shapes.names.end(),
                                        [&](const auto& name) { return shapes.recipe->is_named_by(name.first); });
        return shapes.recipe->shape(parse_written_out(text, first->second, shapes));
    }
    const ModelShape* kin =
        text.find(':') == std::string::npos ? nullptr : shapes.first_of(text.substr(0, text.find(':')));
    if (kin && !prefixed_name) return parse_written_out(text, *kin, shapes);
    fail_usage("-e {} is neither a file nor a descriptor; use a model file, one of {}or a shape such as {}", text,
               all_names, shapes.example);
}

bool is_descriptor(const std::string& text, const Shapes& shapes) try {
    parse_descriptor(text, shapes);
    return true;
} catch (const UsageError&) {
    return false;
}

}  // namespace llmc
