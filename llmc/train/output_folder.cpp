// What a run does to its folder before it trains, and when the folder is lost.
#include <unistd.h>

#include <algorithm>
#include <random>

#include "llmc/train/session.h"

namespace llmc {
namespace {

constexpr double kSharingSeconds = 5;

// The run's models then carry their tokenizer, wherever the folder goes.
void keep_copy_of(const Tokenizer& tokenizer, const RunFolder& folder) {
    const std::map<std::string, std::string>& files = tokenizer.files();
    if (files.empty()) return;
    const auto path_of = [&](const std::string& name) { return folder.path() + "/" + name; };
    const char* own_name = files.count(Tokenizer::kBinName) ? Tokenizer::kBinName : Tokenizer::kJsonName;
    if (exists(path_of(own_name)) && same_file(path_of(own_name), tokenizer.describe())) return;
    std::vector<std::string> different;
    for (const std::string& name : Tokenizer::file_names()) {
        if (!exists(path_of(name))) continue;
        if (!files.count(name) || File::open_to_read(path_of(name)).read_prefix(INT32_MAX) != files.at(name)) {
            different.push_back(name);
        } else if (name == Tokenizer::kBinName) {
            return;  // it is found first, and no other file counts beside it
        }
    }
    if (!different.empty())
        notice("another tokenizer was here, and is now in '{}'", folder.set_aside({}, "previous", different));
    // The tokenizer itself comes last, so that it is never found without its settings.
    for (const auto& [name, content] : files) {
        if (name != own_name && !exists(path_of(name))) write_file(path_of(name), content);
    }
    if (!exists(path_of(own_name))) write_file(path_of(own_name), files.at(own_name));
}

// If each rank had a folder of its own, every save would succeed, and no checkpoint would be whole.
void require_shared(const RunFolder& folder, ProcessGroup& group) {
    const std::string name = group.broadcast(fmt::format("/.shared_{:08x}", std::random_device()())),
                      path = folder.path() + name;
    group.share_errors<Error>([&] {
        if (group.is_root()) File::create(path).sync();
    });
    // A network file system may be slow to show a new file. Listing the folder makes it look again.
    for (const double deadline = now() + kSharingSeconds; !exists(path) && now() < deadline; usleep(100000)) {
        if (is_folder(folder.path())) list_folder(folder.path());
    }
    const bool found = exists(path);
    group.barrier();
    if (group.is_root()) remove_file(path);
    group.share_errors<Error>([&] {
        if (!found)
            fail("-o '{}' is not the folder that rank 0 writes to; give -o a folder that all ranks share",
                 folder.path());
    });
}

void set_aside_earlier_run(const RunFolder& folder, const RunConfig& run) {
    const RunFolder::Contents found = folder.contents();
    std::vector<int64_t> steps = found.complete;
    steps.insert(steps.end(), found.interrupted.begin(), found.interrupted.end());
    // A bare model of step 0 that this run starts from belongs to this run.
    const bool own_start = run.file && same_file(run.file->path, folder.model_path(0)) &&
                           run.file->weights[0].dtype == run.precision && run.save_precision == run.precision;
    std::copy_if(found.unmarked.begin(), found.unmarked.end(), std::back_inserter(steps),
                 [&](int64_t step) { return step > 0 || !own_start; });
    if (steps.empty() && !exists(folder.log_path()) && !exists(folder.metrics_path())) return;
    std::vector<std::string> others{RunFolder::kLogName, RunFolder::kMetricsName};
    others.insert(others.end(), {others[0] + kDroppedSuffix, others[1] + kDroppedSuffix});
    if (!steps.empty()) {
        for (const std::string& name : Tokenizer::file_names()) others.push_back(name);
    }
    notice("'{}' held an earlier run, which is now in '{}'; -y 1 goes on with a run instead", folder.path(),
           folder.set_aside(steps, "previous", others));
}

}  // namespace

void claim_folder(RunFolder& folder, ProcessGroup& group) {
    if (group.is_root()) folder.lock();
    if (!group.alone()) require_shared(folder, group);
    group.share_errors<Error>([&] { folder.require_usable(group.rank()); });
}

void tidy_folder(const RunFolder& folder, const RunConfig& run, const std::vector<int64_t>& damaged,
                 const Tokenizer& tokenizer) {
    folder.remove_temporary_files();
    if (!damaged.empty())
        notice("the checkpoints that were passed over are kept in '{}'", folder.set_aside(damaged, "damaged"));
    if (!run.options.resume) set_aside_earlier_run(folder, run);
    keep_copy_of(tokenizer, folder);
}

void restore_folder(RunFolder& folder, const RunConfig& run, LogFiles& logs, const Tokenizer& tokenizer) {
    if (folder.lock_again() && !logs.main.is_at_its_path()) set_aside_earlier_run(folder, run);
    if (logs.main.is_at_its_path() && logs.metrics.is_at_its_path()) return;
    keep_copy_of(tokenizer, folder);
    logs.main.restore();
    logs.metrics.restore();
}

}  // namespace llmc
