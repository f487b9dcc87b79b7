// A Hugging Face model's config.json, or one object in it. Every error names the file and the key.
#pragma once
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace llmc {

class ModelConfig {
public:
    explicit ModelConfig(const std::string& path);

    // A key that is null counts as absent.
    bool has(const char* key) const;
    bool is_null(const char* key) const;

    // Without a value for it `otherwise`, an absent key is an error. True and false are 1 and 0.
    double number(const char* key, std::optional<double> otherwise = {}) const;
    int64_t count(const char* key, std::optional<int64_t> otherwise = {}) const;  // a whole number above 0
    ModelConfig object(const char* key) const;                                    // empty if it is absent

    // These refuse any other value. An absent key has the first choice, or the required value.
    std::string choice(const char* key, const std::vector<std::string>& choices) const;
    void require(const char* key, double value) const;

    [[noreturn]] void refuse(const char* key, const std::string& reason) const;

private:
    struct Object;
    ModelConfig(std::string path, std::string prefix, std::shared_ptr<const Object> object)
        : path_(std::move(path)), prefix_(std::move(prefix)), object_(std::move(object)) {}

    std::string path_, prefix_;
    std::shared_ptr<const Object> object_;
};

}  // namespace llmc
