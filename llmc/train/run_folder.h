// The folder that -o names: its lock, its file names, and which checkpoints it keeps.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

#include "llmc/base/file.h"

namespace llmc {

struct Retention {
    int64_t interval = 0;    // -n
    int64_t keep = 0;        // -nk; 0 keeps all
    int64_t milestones = 0;  // -nm

    // A checkpoint off the -n grid, such as the last one, never displaces one on it.
    std::vector<int64_t> expired(const std::vector<int64_t>& ascending_steps) const;
};

class RunFolder {
public:
    // Makes the folder, and fails if another run holds it.
    explicit RunFolder(const std::string& path);

    // Moves an earlier run's checkpoints and log into a new subfolder.
    void set_aside_earlier_run() const;

    File start_log() const { return File::create(path_ + "/main.log"); }
    std::string model_path(int64_t step) const;
    void prune(const Retention& retention) const;

private:
    std::string path_;
    File lock_;
};

}  // namespace llmc
