// The self-describing part of a state file: "key=value" entries, each ending in a zero byte, which no
// path or flag can hold. A key may repeat. Readers pass over keys that they do not know.
#pragma once
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace llmc {

class Manifest {
public:
    Manifest() = default;
    Manifest(const std::string& bytes, std::string path);  // `path` is for messages

    std::string bytes() const;

    void add(const std::string& key, const std::string& value) {
        first_.emplace(key, entries_.size());
        entries_.emplace_back(key, value);
    }
    void add(const std::string& key, int64_t value) { add(key, std::to_string(value)); }

    // A list of words is 16 hexadecimal digits each.
    void add_words(const std::string& key, const std::vector<uint64_t>& words);

    bool has(const std::string& key) const { return first_.count(key) > 0; }

    // All but all() fail if the key is missing or its value is not of that form.
    std::vector<std::string> all(const std::string& key) const;
    const std::string& text(const std::string& key) const;
    int64_t number(const std::string& key, int64_t least, int64_t most) const;
    std::vector<uint64_t> words(const std::string& key) const;

    [[noreturn]] void refuse(const std::string& key) const;

private:
    std::string path_;
    std::vector<std::pair<std::string, std::string>> entries_;
    std::map<std::string, size_t> first_;  // where each key first stands
};

}  // namespace llmc
