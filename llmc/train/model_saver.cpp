#include "llmc/train/model_saver.h"

#include <utility>

#include "llmc/base/error.h"
#include "llmc/base/host.h"
#include "llmc/model/model_file.h"

namespace llmc {

ModelSaver::ModelSaver(const std::string& path, DType dtype, const Retention& retention)
    : dtype_(dtype), retention_(retention) {
    if (!path.empty()) folder_.emplace(path);
}

void ModelSaver::attach(Device& device, const ParameterLayout& layout, const Array& weights, const Array& master) {
    device_ = &device;
    layout_ = &layout;
    source_ = master && dtype_ == DType::FP32 ? master : weights;
    if (folder_) folder_->set_aside_earlier_run();
}

std::optional<File> ModelSaver::start_log() const {
    return folder_ ? std::optional(folder_->start_log()) : std::nullopt;
}

void ModelSaver::save(int64_t step, bool last) {
    if (!folder_) return;
    const double start = now();
    const std::string path = folder_->model_path(step);
    try {
        save_model(path, dtype_, *device_, *layout_, source_);
        saved_since_pruning_ = true;
        notice("saved '%s' in %.2f s", path.c_str(), now() - start);
    } catch (const Error& error) {
        if (last) throw;
        notice("step %ld was not saved, and earlier saves are kept: %s", step, error.what());
    }
}

void ModelSaver::prune() {
    if (!folder_ || !std::exchange(saved_since_pruning_, false)) return;
    try {
        folder_->prune(retention_);
    } catch (const Error& error) {
        notice("an old save stays: %s", error.what());
    }
}

}  // namespace llmc
