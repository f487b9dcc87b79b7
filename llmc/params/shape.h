// Which model this is, and how large; and the descriptors that say the same in words.
#pragma once
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace llmc {

constexpr int64_t kMaxLayers = 4096, kMaxChannels = 16384, kMaxHeadSize = 128, kMaxRank = 1024;
constexpr int64_t kMaxContext = 1 << 20, kMaxVocabulary = 1 << 20;

struct ModelShape {
    int64_t layers = 0, channels = 0, heads = 0, context = 0, vocabulary = 0, padded_vocabulary = 0;

    std::string family = "gpt2";               // llm.c's files name none
    std::string variant{};                     // of a story that has been changed
    std::map<std::string, double> settings{};  // whatever else the family has, by its key in a descriptor

    double setting(const std::string& key, double otherwise = 0) const {
        return settings.count(key) != 0 ? settings.at(key) : otherwise;
    }
    int64_t key_heads() const { return int64_t(setting("kv", double(heads))); }
    int64_t head_size() const { return settings.count("d") != 0 ? int64_t(setting("d")) : channels / heads; }

    // Whether the six numbers say it all, as they do in llm.c's files.
    bool is_llmcs() const { return family == ModelShape().family && variant.empty() && settings.empty(); }

    // "gpt2:l12,c768,h12,t1024,v50257", and then the settings. A variant follows the family, as in "gpt2+relu:".
    std::string descriptor() const;

    // The reverse, for a descriptor in a file. Fails if it is malformed.
    void read_descriptor(const std::string& text);

    // Why the kernels cannot run this shape, or nothing.
    std::optional<std::string> problem() const;
};

// The shape that a well-formed descriptor gives in full.
ModelShape described(const std::string& descriptor);

// A kind of model together with a way to train it. In a descriptor its name stands in place of the family. A file
// records only the shape that it came to, and a checkpoint the flags, so a recipe can change without affecting either.
struct Recipe {
    const char* name;
    ModelShape (*shape)(ModelShape stated);                // adds the settings that are not stated
    std::vector<std::string> (*flags)(const ModelShape&);  // defaults for a new run
    int64_t (*step_tokens)(const ModelShape&);             // on each rank, unless -b or -d is given

    bool is_named_by(const std::string& descriptor) const;
};

// What -e takes in place of a file.
struct Shapes {
    std::vector<std::pair<std::string, ModelShape>> names;  // their families may also be written out
    std::vector<std::string> settings{};                    // that a written-out shape may have
    const char* example = "gpt2:l4,c128,h4,t256,v257 (layers, channels, heads, context, vocabulary)";
    const Recipe* recipe = nullptr;  // some of the names then start with its name

    const ModelShape* first_of(const std::string& family) const;  // null if no name has that family
};

// Takes one of the names, or a shape that is written out as descriptor() writes it. Its context and vocabulary
// default to those of its family's first name. Given a `vocabulary`, that serves unless the text has its own. Anything
// else is a usage error.
ModelShape parse_descriptor(const std::string& text, Shapes shapes, int64_t vocabulary = 0);
bool is_descriptor(const std::string& text, const Shapes& shapes);

}  // namespace llmc
