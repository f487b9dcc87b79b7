// Saves a run's models into its folder. Without a folder it does nothing.
#pragma once
#include <optional>

#include "llmc/device.h"
#include "llmc/model/layout.h"
#include "llmc/train/run_folder.h"

namespace llmc {

class ModelSaver {
public:
    // Takes the folder's lock. An empty path means no folder.
    ModelSaver(const std::string& path, DType dtype, const Retention& retention);

    bool active() const { return folder_.has_value(); }

    // Once the weights exist, and so nothing is left to refuse, an earlier run in the folder is set aside.
    void attach(Device& device, const ParameterLayout& layout, const Array& weights, const Array& master);

    std::optional<File> start_log() const;

    // A failure is fatal only for the last save: until then, a later one may succeed.
    void save(int64_t step, bool last);
    void prune();

private:
    std::optional<RunFolder> folder_;
    DType dtype_;
    Retention retention_;
    Device* device_ = nullptr;
    const ParameterLayout* layout_ = nullptr;
    Array source_;
    bool saved_since_pruning_ = false;
};

}  // namespace llmc
