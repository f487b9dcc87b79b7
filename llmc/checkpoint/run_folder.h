// The folder that -o names: its lock, its file names, and which checkpoints it keeps.
//
// A checkpoint is complete once its marker, DONE_NNNNNNNN, exists. While the checkpoint is being written or removed,
// the marker has a temporary name. So after a crash, files with a temporary marker are our own leftovers and may be
// deleted, while files without any marker belong to the user and are never touched.
#pragma once
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "llmc/base/file.h"

namespace llmc {

struct Retention {
    int64_t interval = 0;                     // -n
    int64_t keep = 0;                         // -nk; 0 keeps all
    int64_t milestones = 0;                   // -nm
    int64_t best = 0;                         // --keep-best
    std::map<int64_t, double> losses{};       // of validation, by step
    std::set<int64_t> only_for_their_loss{};  // these go once they are not among the best, and count for nothing else

    // The `best` of these steps with the lowest loss. Of equal ones, the earlier wins.
    std::vector<int64_t> best_of(const std::vector<int64_t>& steps) const;

    bool keeps_forever(int64_t step) const {
        return keep == 0 || (milestones > 0 && step > 0 && step % milestones == 0);
    }

    // The steps to delete. A checkpoint at a step that -n does not divide, such as the last, never pushes out one at
    // a step that it does.
    std::vector<int64_t> expired(const std::vector<int64_t>& ascending_steps) const;

    // The largest number of new checkpoints on disk at once while a run goes from `step` to `last_step`.
    int64_t most_at_once(int64_t step, int64_t last_step) const;
};

// The step in a name such as model_00000012.bin, state_00000012_00000.bin or DONE_00000012.
std::optional<int64_t> step_in_name(const std::string& name);
inline std::optional<int64_t> step_of_file(const std::string& path) { return step_in_name(file_name_of(path)); }

class RunFolder {
public:
    static constexpr const char *kLogName = "main.log", *kMetricsName = "metrics.jsonl";

    explicit RunFolder(std::string path) : path_(std::move(path)) {}

    // Makes the folder, and fails if another run holds it.
    void lock();

    // Does the same again if the folder has been removed or renamed since, and returns whether it was.
    bool lock_again();

    // Tries on a small file all that a save and a log need, and fails with the cause.
    void require_usable(int64_t rank) const;

    const std::string& path() const { return path_; }
    std::string log_path() const { return path_ + "/" + kLogName; }
    std::string metrics_path() const { return path_ + "/" + kMetricsName; }
    std::string model_path(int64_t step) const;
    std::string state_path(int64_t step, int64_t rank) const;
    std::string done_path(int64_t step) const;

    // Steps, ascending.
    struct Contents {
        std::vector<int64_t> complete, interrupted, unmarked;
        std::vector<int64_t> models;  // those that have a model file, whatever their marker
    };
    Contents contents() const;

    void begin(int64_t step, int64_t ranks);
    void sync_logs() const;
    void commit(int64_t step, const std::string& marker_text) const;
    void remove(int64_t step);
    void release(int64_t step) const noexcept;  // removes the temporary marker, so that the files are kept

    // Also removes interrupted checkpoints that are older than a complete one.
    void prune(const Retention& retention);
    void remove_temporary_files() const;

    // Moves these steps' files, and any others named, into a new subfolder PREFIX_N, whose path it returns.
    std::string set_aside(const std::vector<int64_t>& steps, const char* prefix,
                          const std::vector<std::string>& others = {}) const;

private:
    void list_once();

    std::string path_;
    std::optional<File> lock_;
    std::map<int64_t, int64_t> prunable_;  // the steps that pruning may yet remove, and the ranks that saved each
    bool listed_ = false;
};

}  // namespace llmc
