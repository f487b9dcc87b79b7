#include "llmc/hub/model_config.h"

#include "llmc/base/numeric.h"
#include "llmc/base/text.h"
#include "llmc/hub/json.h"

namespace llmc {

// NOLINTNEXTLINE(bugprone-exception-escape): a null JSON value is made without throwing
struct ModelConfig::Object {
    nlohmann::json json;
};

ModelConfig::ModelConfig(const std::string& path) : path_(path) {
    const File file = File::open_to_read(path);
    if (file.size() > 16 * kMiB)
        fail("'{}' has {} bytes, which no model's config has; download it again", path, file.size());
    object_ = std::make_shared<Object>(Object{parse_json_object(read_text(file), path)});
}

bool ModelConfig::has(const char* key) const { return object_->json.contains(key) && !is_null(key); }
bool ModelConfig::is_null(const char* key) const { return object_->json.contains(key) && object_->json[key].is_null(); }

void ModelConfig::refuse(const char* key, const std::string& reason) const {
    fail("'{}': {}{} is {:.200}, {}", path_, prefix_, key, has(key) ? object_->json[key].dump() : "missing", reason);
}

double ModelConfig::number(const char* key, std::optional<double> otherwise) const {
    if (!has(key) && otherwise) return *otherwise;
    if (has(key) && object_->json[key].is_boolean()) return double(object_->json[key].get<bool>());
    if (has(key) && object_->json[key].is_number() && std::abs(object_->json[key].get<double>()) <= INT32_MAX)
        return object_->json[key].get<double>();
    refuse(key, "and must be a number below 2^31; mend the file, or download it again");
}

int64_t ModelConfig::count(const char* key, std::optional<int64_t> otherwise) const {
    if (!has(key) && otherwise) return *otherwise;
    const double value = number(key);
    if (value < 1 || value != std::floor(value)) refuse(key, "and must be a whole number above 0; mend the file");
    return int64_t(value);
}

ModelConfig ModelConfig::object(const char* key) const {
    if (has(key) && !object_->json[key].is_object()) refuse(key, "and must be an object; mend the file");
    const auto inner = std::make_shared<Object>();
    inner->json = has(key) ? object_->json[key] : nlohmann::json::object();
    return {path_, prefix_ + key + ".", inner};
}

std::string ModelConfig::choice(const char* key, const std::vector<std::string>& choices) const {
    std::string all;
    for (const std::string& choice : choices) {
        if (!has(key) || object_->json[key] == choice) return choice;
        all += (all.empty() ? "" : ", ") + choice;
    }
    refuse(key, fmt::format("and this trainer computes only {}; choose another model", all));
}

void ModelConfig::require(const char* key, double value) const {
    if (number(key, value) != value)
        refuse(key, fmt::format("and this trainer computes only {}; choose another model", value));
}

}  // namespace llmc
