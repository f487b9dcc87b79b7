// Adapters are worthless on any other model than the one that they were trained on, so they know it by its content.
#include <map>

#include "llmc/base/parallel.h"
#include "llmc/train/model_source.h"

namespace llmc {
namespace {

// The checksum of the checksums of each 16 MiB of the weights' files, in the order of the files' names.
uint64_t content_of(const StoredModel& model) {
    constexpr int64_t kBlockBytes = 16 * kMiB, kPartBytes = kMiB / 4;
    std::map<std::string, const File*> files;
    for (const FileSection& section : model.weights) files[section.file->path()] = section.file.get();
    std::vector<std::pair<const File*, Range>> blocks;
    int64_t bytes = 0;
    for (const auto& [path, file] : files) {
        bytes += file->size();
        for (int64_t at = 0; at < file->size(); at += kBlockBytes)
            blocks.emplace_back(file, Range{at, std::min(at + kBlockBytes, file->size())});
    }
    Progress progress("identifying the base model", bytes);
    std::vector<uint64_t> checksums(blocks.size());
    parallel_for(int64_t(blocks.size()), [&](int64_t i) {
        const auto& [file, range] = blocks[i];
        std::string part(kPartBytes, '\0');
        Checksum checksum;
        for (int64_t at = range.begin; at < range.end; at += kPartBytes) {
            file->read_at(at, part.data(), std::min(kPartBytes, range.end - at));
            checksum.add(part.data(), std::min(kPartBytes, range.end - at));
        }
        checksums[i] = checksum.value();
        progress.advance(range.size());
    });
    return Checksum().add(checksums.data(), int64_t(checksums.size() * sizeof(uint64_t))).value();
}

// Where a base may have gone: with the whole project, or to lie in the current folder or beside the run.
std::vector<std::string> places_to_look(const StoredModel& adapters, const Options& options) {
    const BaseModel& base = adapters.traits.base;
    std::vector<std::string> places{base.path, base.name};
    if (options.model) places.insert(places.begin(), *options.model);
    for (const std::string& folder : {std::string("."), folder_of(real_path(folder_of(adapters.path)))}) {
        places.push_back(folder + "/" + base.name);
        for (const std::string& name : list_folder(folder)) {
            const std::string path = fmt::format("{}/{}", folder, name);
            if (ends_with(name, ".bin") || exists(path + "/config.json")) places.push_back(path);
        }
    }
    return places;
}

}  // namespace

BaseModel identify_base(const StoredModel& base, const std::string& name) {
    const std::string path = ends_with(base.path, "/config.json") ? folder_of(base.path) : base.path;
    if ((name + real_path(path)).find('\n') != std::string::npos)
        fail_usage("the path of -e holds a line break; rename it");
    return {fmt::format("{:016x}", content_of(base)), real_path(path), path};
}

StoredModel find_base(const StoredModel& adapters, const Options& options, const Story& story) {
    const BaseModel& wanted = adapters.traits.base;
    const std::string descriptor = without_adapters(adapters.layout.shape()).descriptor();
    const auto is_the_one = [&](const StoredModel& model) {
        return model.layout.shape().descriptor() == descriptor &&
               fmt::format("{:016x}", content_of(model)) == wanted.checksum;
    };
    if (!options.base.empty()) {
        StoredModel model = open_stored(options.base, story);
        if (is_the_one(model)) return model;
        fail("--base '{}' is not the model that '{}' was trained on, which was '{}'; give that one", options.base,
             adapters.path, wanted.path);
    }
    for (const std::string& place : places_to_look(adapters, options)) try {
            if (!exists(place)) continue;
            if (StoredModel model = open_stored(place, story); is_the_one(model)) return model;
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): what cannot be opened is not the base
        }
    fail("'{}' holds adapters for the model '{}', which {}; say where that model is with --base PATH", adapters.path,
         wanted.path, exists(wanted.path) ? "now has other content" : "is no longer there");
}

}  // namespace llmc
