#include "llmc/checkpoint/checkpoint.h"

#include <algorithm>

namespace llmc {
namespace {

ModelFile open_model(const std::string& path, const LayoutOf& layout_of) {
    if (!exists(path)) fail("'{}' is missing; restore it from a copy", path);
    return {path, layout_of};
}

void require_same_model(const ModelFile& model, const StateFile& state, const std::string& path) {
    const bool same_shape = state.shape.descriptor() == model.layout.shape().descriptor() &&
                            state.shape.padded_vocabulary == model.layout.shape().padded_vocabulary;
    if (!same_shape || (state.model && state.model->header != checksum_of(model.header))) {
        fail(
            "'{}' is damaged, or does not belong with '{}': its header does not match the checksum; restore it from a "
            "copy",
            model.path(), path);
    }
}

// Older model files do not say that they were tuned on masked shards. Without --mix, only those are read by source.
void learn_from_state(ModelFile& model, const StateFile& state) {
    if (state.model) model.weights.checksums = state.model->blocks;
    const RunRecord& record = state.record;
    const bool mixed = std::any_of(record.settings.begin(), record.settings.end(),
                                   [](const std::string& setting) { return starts_with(setting, "--mix="); });
    if (!mixed && !record.order.sources.empty() && record.step > record.order.first_step)
        model.traits.marks_prompts = true;
}

StateFile open_state(const RunFolder& folder, int64_t step, int64_t rank, const ModelFile& model,
                     const LayoutOf& layout_of) {
    const std::string path = folder.state_path(step, rank);
    File file = File::open_to_read(path);
    StateFile state = has_magic(file, Magic::LlmcState) ? read_llmc_state(std::move(file), model.layout)
                                                        : read_state(std::move(file), layout_of);
    if (state.record.step != step || state.rank != rank) {
        fail("'{}' holds step {} of rank {}; give it its own name back", path, state.record.step, state.rank);
    }
    require_same_model(model, state, path);
    return state;
}

// Two runs practically never have the same latest losses.
bool of_one_run(const StateFile& a, const StateFile& b) {
    return a.from_llmc == b.from_llmc && a.ranks == b.ranks && a.record.guard.losses == b.record.guard.losses &&
           a.record.order.seed == b.record.order.seed && a.record.shards == b.record.shards;
}

bool covers_exactly(StoredArray& array, int64_t total) {
    std::sort(array.begin(), array.end(),
              [](const auto& a, const auto& b) { return a.indices.begin < b.indices.begin; });
    int64_t next = 0;
    for (const FileSection& section : array) {
        if (section.indices.begin != next || section.dtype != array[0].dtype) return false;
        next = section.indices.end;
    }
    return next == total;
}

bool holds_owned(const StoredArray& array, const Sharding& sharding) {
    const std::vector<Range> pieces = sharding.owned().pieces(sharding.layout());
    return std::all_of(pieces.begin(), pieces.end(), [&](const Range& piece) {
        const int64_t first = sharding.layout().index_of(piece.begin);
        return std::any_of(array.begin(), array.end(), [&](const FileSection& section) {
            return section.indices.begin <= first && first + piece.size() <= section.indices.end;
        });
    });
}

}  // namespace

Checkpoint::Checkpoint(const RunFolder& folder, int64_t step, const LayoutOf& layout_of, int64_t ranks)
    : model(open_model(folder.model_path(step), layout_of)),
      state(open_state(folder, step, 0, model, layout_of)),
      layout_of_(layout_of) {
    learn_from_state(model, state);
    model_weights = {model.weights};
    for (int64_t rank = 1; rank < std::min(ranks, state.ranks); rank++) add_sections_of(folder, rank);
}

void Checkpoint::add_sections_of(const RunFolder& folder, int64_t rank) {
    if (state.replicated) return;
    const StateFile other = open_state(folder, state.record.step, rank, model, layout_of_);
    if (!of_one_run(state, other)) {
        fail("'{}' is from another run than rank 0's state; restore it from a copy",
             folder.state_path(state.record.step, rank));
    }
    for (const auto& [name, sections] : other.arrays) {
        state.arrays[name].insert(state.arrays[name].end(), sections.begin(), sections.end());
    }
}

void Checkpoint::finish_opening(const RunFolder& folder, const Sharding& sharding) {
    const int64_t own = sharding.world().rank;
    if (own < state.ranks) add_sections_of(folder, own);
    const auto is_here = [&](const auto& named) { return holds_owned(named.second, sharding); };
    if (!state.arrays.empty() && std::all_of(state.arrays.begin(), state.arrays.end(), is_here)) return;
    for (int64_t rank = 1; rank < state.ranks; rank++) {
        if (rank != own) add_sections_of(folder, rank);
    }
}

Checkpoint::Checkpoint(const RunFolder& folder, int64_t step, const LayoutOf& layout_of)
    : Checkpoint(folder, step, layout_of, kMostRanks) {
    for (const char* required : {kFirstMoments, kSecondMoments}) state.arrays[required];
    for (auto& [name, array] : state.arrays) {
        if (covers_exactly(array, model.layout.parameter_count())) continue;
        fail("'{}' and the other ranks' files do not hold the array '{}' exactly once; restore them from a copy",
             folder.state_path(step, 0), name);
    }
}

const StoredArray& Checkpoint::exact_weights() const {
    for (const char* name : {kMasterWeights, kWorkingWeights}) {
        if (state.arrays.count(name)) return state.arrays.at(name);
    }
    return model_weights;
}

const StoredArray& Checkpoint::working_weights(DType precision) const {
    const StoredArray& as_run = state.arrays.count(kWorkingWeights) ? state.arrays.at(kWorkingWeights) : model_weights;
    return as_run[0].dtype == precision ? as_run : exact_weights();
}

void Checkpoint::verify() const {
    StoredArray everything = model_weights;
    for (const auto& named : state.arrays)
        everything.insert(everything.end(), named.second.begin(), named.second.end());
    verify_stored(model.layout, everything);
}

ModelFile open_checked_model(const std::string& path, const LayoutOf& layout_of) {
    ModelFile model(path, layout_of);
    const auto step = step_of_file(path);
    const std::string state_path = step ? RunFolder(folder_of(path)).state_path(*step, 0) : "";
    // People delete state files to save space, and the model is good without them.
    if (!exists(state_path)) return model;
    std::optional<StateFile> state;
    try {
        File file = File::open_to_read(state_path);
        if (!has_magic(file, Magic::LlmcState)) state = read_state(std::move(file), layout_of);
    } catch (const Error& error) {
        notice("'{}' cannot be verified: {}", path, error.what());
    }
    if (!state || !state->model) return model;
    require_same_model(model, *state, state_path);
    learn_from_state(model, *state);
    return model;
}

ModelFile newest_model(const RunFolder& folder, const LayoutOf& layout_of) {
    const RunFolder::Contents contents = folder.contents();
    if (!contents.complete.empty()) return open_checked_model(folder.model_path(contents.complete.back()), layout_of);
    if (contents.models.empty()) {
        fail("the folder '{}' holds no model_NNNNNNNN.bin; give -e a run's folder, a model file or a descriptor",
             folder.path());
    }
    return {folder.model_path(contents.models.back()), layout_of};
}

}  // namespace llmc
