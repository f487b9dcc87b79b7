// A safetensors file is the length of its header in 8 bytes, that header in JSON, and then the tensors' bytes.
#include "llmc/hub/safetensors.h"

#include <map>
#include <set>

#include "llmc/base/bin_header.h"
#include "llmc/base/text.h"
#include "llmc/hub/json.h"

namespace llmc {
namespace {

constexpr int64_t kMostHeaderBytes = 100 * kMiB;

struct StoredTensor {
    std::shared_ptr<File> file;
    std::string dtype;
    std::vector<int64_t> shape;
    Range bytes;
};
using StoredTensors = std::map<std::string, StoredTensor>;

std::vector<std::string> weight_files(const std::string& folder) try {
    const std::string single = folder + "/model.safetensors", index = single + ".index.json";
    if (exists(single)) return {single};
    if (!exists(index)) {
        fail(
            "'{}' has a config.json, but no model.safetensors and no model.safetensors.index.json; download those "
            "too{}",
            folder, exists(folder + "/pytorch_model.bin") ? ", or have transformers save pytorch_model.bin again" : "");
    }
    std::set<std::string> paths;
    const nlohmann::json json = parse_json_object(read_text(File::open_to_read(index)), index);
    for (const auto& entry : json.at("weight_map")) {
        const std::string name = entry.get<std::string>(), path = fmt::format("{}/{}", folder, name);
        if (name.find('/') != std::string::npos || !exists(path))
            fail("'{}' names the shard '{}', which is not in that folder; download it", index, name);
        paths.insert(path);
    }
    return {paths.begin(), paths.end()};
} catch (const nlohmann::json::exception&) {
    fail("the index in '{}' has no weight_map from names to files; download it again", folder);
}

void read_tensors(StoredTensors& tensors, const std::string& path) try {
    const auto file = std::make_shared<File>(File::open_to_read(path));
    const std::string start = file->read_prefix(9);
    int64_t length = 0;
    memcpy(&length, start.data(), std::min(start.size(), sizeof length));
    if (start.size() < 9 || start[8] != '{' || length < 2 || length > kMostHeaderBytes)
        fail("'{}' is {}, not a safetensors file; download it again", path, describe_kind(*file));
    const auto require_bytes = [&](int64_t bytes) {
        if (file->size() < bytes)
            fail("'{}' is truncated: it has {} bytes, and its header needs {}; download it again", path, file->size(),
                 bytes);
    };
    require_bytes(8 + length);
    const nlohmann::json header = parse_json_object(file->read_prefix(8 + length).substr(8), path);
    int64_t end = 0;
    for (const auto& [name, entry] : header.items()) {
        if (name == "__metadata__") continue;
        const auto offset = [&, &entry = entry](int i) {
            return 8 + length + std::clamp<int64_t>(entry.at("data_offsets").at(i), 0, INT64_MAX / 2);
        };
        tensors[name] = {file, entry.at("dtype"), entry.at("shape"), {offset(0), offset(1)}};
        end = std::max(end, offset(1));
    }
    require_bytes(end);
} catch (const nlohmann::json::exception&) {
    fail("'{}' has a damaged header: a tensor lacks its dtype, shape or offsets; download it again", path);
}

std::string text_of(const std::vector<int64_t>& shape) {
    std::string text;
    for (const int64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
    return text;
}

FileSection section_of(const StoredTensor& stored, const TensorPart& part) {
    const std::string& path = stored.file->path();
    if (stored.dtype != "F32" && stored.dtype != "F16" && stored.dtype != "BF16")
        fail("'{}' holds {} as {}, so the model is quantised; use one in F32, F16 or BF16", path, part.name,
             stored.dtype);
    if (stored.shape != part.shape) {
        fail("'{}' holds {} with the shape ({}), and config.json implies ({}); check that both are of one model", path,
             part.name, text_of(stored.shape), text_of(part.shape));
    }
    FileSection section{
        stored.file, stored.bytes.begin,   stored.dtype == "BF16" ? DType::BF16 : DType::FP32, part.indices,
        {},          stored.dtype == "F16"};
    if (section.bytes() == stored.bytes.size()) return section;
    fail("'{}' has a damaged header: {} takes {} bytes, not {}; download it again", path, part.name,
         stored.bytes.size(), section.bytes());
}

// Some files of tied models hold the embedding a second time, as the head.
bool are_equal(const StoredTensor& a, const StoredTensor& b) {
    constexpr int64_t kPart = 4 * kMiB;
    std::string first(kPart, '\0'), second = first;
    bool equal = a.dtype == b.dtype && a.bytes.size() == b.bytes.size();
    for (int64_t at = 0; equal && at < a.bytes.size(); at += kPart) {
        a.file->read_at(a.bytes.begin + at, first.data(), std::min(kPart, a.bytes.size() - at));
        b.file->read_at(b.bytes.begin + at, second.data(), std::min(kPart, a.bytes.size() - at));
        equal = first == second;
    }
    return equal;
}

}  // namespace

StoredArray open_safetensors(const std::string& folder, const ParameterLayout& layout) {
    StoredTensors tensors;
    for (const std::string& path : weight_files(folder)) read_tensors(tensors, path);
    const std::vector<TensorPart> parts = layout.parts();
    StoredTensors unused = tensors;
    StoredArray array;
    for (const TensorPart& part : parts) {
        if (unused.erase(part.name) == 0)
            fail(
                "the safetensors in '{}' lack {}, which config.json implies; check that both are of one model, and "
                "complete",
                folder, part.name);
        array.push_back(section_of(tensors[part.name], part));
    }
    for (const auto& [name, tensor] : unused) {
        if (ends_with(name, "rotary_emb.inv_freq") ||
            (name == "lm_head.weight" && are_equal(tensor, tensors[parts[0].name])))
            continue;
        fail("'{}' holds {}, for which config.json has no place; check that both are of one model", tensor.file->path(),
             name);
    }
    return array;
}

}  // namespace llmc
