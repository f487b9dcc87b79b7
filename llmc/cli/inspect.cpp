// The inspect command: describes a file or a run's folder, and verifies every byte of it.
#include <algorithm>
#include <cstdio>

#include "llmc/cli/commands.h"
#include "llmc/train/history.h"

namespace llmc {
namespace {

void row(const char* name, const std::string& value) { printf("%-12s %s\n", name, printable(value).c_str()); }

void describe_shape(const ParameterLayout& layout) {
    row("shape",
        fmt::format("{}, padded vocabulary {}", layout.shape().descriptor(), layout.shape().padded_vocabulary));
    row("parameters", std::to_string(layout.parameter_count()));
}

void describe_traits(const ModelFile& model) {
    const ModelTraits& traits = model.traits;
    const int64_t context = model.layout.shape().context;
    if (traits.untrained_positions > 0)
        row("trained on", fmt::format("{} of its {} positions", context - traits.untrained_positions, context));
    if (traits.marks_prompts) row("prompts", "begin with the end-of-text token");
    if (traits.exact_gelu) row("activation", "the exact GELU");
}

void describe_state(const StateFile& state, const LayoutOf& layout_of) {
    const RunRecord& record = state.record;
    describe_shape(layout_of(state.shape));
    row("step", std::to_string(record.step));
    for (const auto& [name, array] : state.arrays) {
        int64_t bytes = 0;
        for (const FileSection& section : array) bytes += section.bytes();
        row("array", fmt::format("{}, {}, {}", name, name_of(array[0].dtype), format_bytes(bytes)));
    }
    if (state.from_llmc) return row("format", "llm.c's, which records no settings");
    row("ranks", std::to_string(state.ranks));
    row("machine", record.machine);
    row("data order",
        fmt::format("{} shards, seed {}, B {}, T {}, {} ranks, since step {}", record.shards.size(), record.order.seed,
                    record.order.B, record.order.T, record.order.ranks, record.order.first_step));
    if (const ReferenceScores& reference = record.reference; !reference.entries.empty())
        row("reference", fmt::format("the scores of {} pairs at step {}", reference.entries.size(), reference.step));
    for (const std::string& setting : record.settings) row("setting", setting);
}

const char* verdict(bool has_checksums) { return has_checksums ? "checksums match" : "finite; there are no checksums"; }

void inspect_model(const std::string& path, const LayoutOf& layout_of) {
    const ModelFile model = open_checked_model(path, layout_of);
    row("kind", fmt::format("model, {}", name_of(model.weights.dtype)));
    describe_shape(model.layout);
    describe_traits(model);
    for (const ParameterTensor& tensor : model.layout.tensors()) {
        const auto [first, second] = tensor.spec.shape;
        if (tensor.layer <= 0)
            row("tensor",
                fmt::format("{} {}{}", tensor.spec.name, first, second > 0 ? fmt::format(" x {}", second) : ""));
    }
    if (const auto step = step_of_file(path)) row("step", std::to_string(*step));
    verify_stored(model.layout, {model.weights});
    row("content", verdict(!model.weights.checksums.empty()));
}

void inspect_state(File file, const LayoutOf& layout_of) {
    row("kind", "training state");
    const std::string path = file.path();
    const auto read_with_model = [&] {
        const auto step = step_of_file(path);
        if (!step)
            fail("'{}' is llm.c's state, which has no shape; keep it beside its model, under its own name", path);
        return Checkpoint(RunFolder(folder_of(path)), *step, layout_of).state;
    };
    const StateFile state = has_magic(file, Magic::State) ? read_state(std::move(file), layout_of) : read_with_model();
    describe_state(state, layout_of);
    for (const auto& named : state.arrays) verify_stored(layout_of(state.shape), named.second);
    row("content", verdict(!state.from_llmc));
}

void inspect_step(const RunStep& found, const LayoutOf& layout_of) {
    if (!exists(found.folder.done_path(found.step)))
        return inspect_model(found.folder.model_path(found.step), layout_of);
    const Checkpoint checkpoint(found.folder, found.step, layout_of);
    row("kind", "checkpoint");
    describe_traits(checkpoint.model);
    describe_state(checkpoint.state, layout_of);
    checkpoint.verify();
    row("content", verdict(!checkpoint.state.from_llmc));
}

void inspect_shard(const std::string& path) {
    constexpr int64_t kChunk = 1 << 20;
    Tokenizer none("", {}, kMaxVocabulary);
    Corpus corpus("inspect", {path}, kMaxVocabulary, none);
    const TokenShard& shard = corpus.shards()[0];
    const char* masked_kind = shard.holds_pairs ? "token shard of preference pairs" : "token shard with a loss mask";
    row("kind", corpus.is_masked() ? masked_kind : "token shard");
    row("tokens", std::to_string(corpus.tokens()));
    std::vector<int32_t> tokens;
    int64_t largest = 0, targets = 0;
    for (int64_t first = 0; first < shard.tokens; first += kChunk) {
        tokens.resize(std::min(kChunk, shard.tokens - first));
        corpus.read(0, first, int64_t(tokens.size()), tokens.data());
        for (const int32_t token : tokens) {
            largest = std::max<int64_t>(largest, token & kIdBits);
            targets += int64_t((token & kTargetBit) != 0);
        }
    }
    row("largest id", std::to_string(largest));
    if (!corpus.is_masked()) return;
    row("rows", fmt::format("{}, for -t {}", shard.inputs() / shard.masked_T, shard.masked_T));
    row("targets", std::to_string(targets));
}

void inspect_tokenizer(const std::string& path) {
    const Tokenizer tokenizer(path, {}, kMaxVocabulary);
    row("kind", "tokenizer");
    row("tokens", std::to_string(tokenizer.size()));
    row("end of text", std::to_string(tokenizer.end_of_text()));
}

void inspect_folder(const RunFolder& folder, const LayoutOf& layout_of) {
    const RunFolder::Contents contents = folder.contents();
    if (contents.complete.empty() && contents.models.empty()) {
        fail("the folder '{}' holds no checkpoint; name a run's folder, or a file", folder.path());
    }
    row("kind", "run folder");
    std::optional<Checkpoint> newest;
    int damaged = 0;
    const auto check = [&](const char* kind, int64_t step, const std::function<std::string()>& verify) {
        std::string result;
        try {
            result = verify();
        } catch (const Error& error) {
            result = std::string("DAMAGED: ") + error.what();
            damaged++;
        }
        row(kind, fmt::format("step {}: {}", step, result));
    };
    for (const int64_t step : contents.complete) {
        check("checkpoint", step, [&] {
            const Checkpoint checkpoint(folder, step, layout_of);
            checkpoint.verify();
            newest = checkpoint;
            return fmt::format("model of {}, {}", format_bytes(checkpoint.model.weights.bytes()),
                               verdict(!newest->state.from_llmc));
        });
    }
    for (const int64_t step : contents.unmarked) {
        check("no DONE file", step, [&] {
            const ModelFile model(folder.model_path(step), layout_of);
            verify_stored(model.layout, {model.weights});
            return model.layout.shape().descriptor() + ", " + verdict(false);
        });
    }
    for (const int64_t step : contents.interrupted) row("unfinished", fmt::format("step {}", step));
    if (const auto best = best_step(folder)) {
        row("best", fmt::format("step {}: val loss {:f}{}", best->step, best->loss,
                                exists(folder.model_path(best->step)) ? "" : ", not kept"));
    }
    if (newest) {
        describe_traits(newest->model);
        describe_state(newest->state, layout_of);
    }
    if (damaged > 0) fail("'{}' has {} damaged checkpoints; -y 1 passes over them", folder.path(), damaged);
}

}  // namespace

void run_inspect(const std::string& path, const LayoutOf& layout_of) {
    if (const auto found = find_step(path)) return inspect_step(*found, layout_of);
    if (is_folder(path)) return inspect_folder(RunFolder(path), layout_of);
    File file = File::open_to_read(path);
    row("size", fmt::format("{} bytes", file.size()));
    if (has_magic(file, Magic::Model)) return inspect_model(path, layout_of);
    if (has_magic(file, Magic::State) || has_magic(file, Magic::LlmcState))
        return inspect_state(std::move(file), layout_of);
    if (has_magic(file, Magic::Shard) || has_magic(file, Magic::WideShard) || has_magic(file, Magic::MaskedShard))
        return inspect_shard(path);
    if (has_magic(file, Magic::Tokenizer) || ends_with(path, ".json")) return inspect_tokenizer(path);
    fail("'{}' is {}; inspect takes a model, a state, a shard, a tokenizer or a run's folder. {}", path,
         describe_kind(file), how_to_convert(path));
}

}  // namespace llmc
