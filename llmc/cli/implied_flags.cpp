#include "llmc/cli/implied_flags.h"

#include "llmc/base/bin_header.h"
#include "llmc/data/input_files.h"

namespace llmc {
namespace {

// The rates are torchtune's for LoRA and TRL's for DPO. Unprompted samples say little about a model that answers.
std::vector<std::string> tuning_flags(const Options& o) {
    const char* rate = o.dpo == 0 ? "3e-4" : o.lora > 0 ? "5e-6" : "1e-6";
    std::vector<std::string> flags{"--lr", rate, "--warmup=-1", "--sample-every=0"};
    if (o.schedule != Schedule::Kind::Constant) flags.emplace_back("--final-lr-fraction=0");
    return flags;
}

// That of the first masked shard in the data. Whatever is wrong with the data is reported when it is opened.
std::optional<int64_t> masked_row_length(const Options& o) try {
    std::vector<std::string> patterns;
    if (o.train_data) patterns.push_back(*o.train_data);
    for (const MixFlag& source : o.mix) patterns.push_back(source.pattern);
    if (o.val_data) patterns.push_back(*o.val_data);
    for (const std::string& pattern : patterns) {
        for (const std::string& path : list_input("-i", pattern).paths()) {
            const File file = File::open_to_read(path);
            if (!has_magic(file, Magic::MaskedShard)) continue;
            const int64_t T = read_header(file, Magic::MaskedShard, "")[3];
            if (T >= 1 && T <= 1 << 20) return T;
        }
    }
    return std::nullopt;
} catch (const Error&) {
    return std::nullopt;
}

// A default must not clash with a given flag: -k constant refuses a -q, and -d must suit -b and -t.
CommandLine with_recipe(const CommandLine& line, const Shapes& sizes, int64_t ranks) {
    const Options& o = line.options;
    if (o.command != Command::Train || !o.model || !sizes.recipe || !sizes.recipe->is_named_by(*o.model) ||
        !is_descriptor(*o.model, sizes))
        return line;
    const ModelShape shape = parse_descriptor(*o.model, sizes);
    std::vector<std::string> flags = sizes.recipe->flags(shape);
    if (o.schedule == Schedule::Kind::Constant) flags.emplace_back("--final-lr-fraction=1");
    const int64_t T = o.seq_len.value_or(std::min(kDefaultSeqLen, shape.context));
    if (!o.batch)
        flags.push_back(fmt::format("--total-batch={}", ranks * round_up(sizes.recipe->step_tokens(shape), T)));
    return with_defaults(line, flags);
}

}  // namespace

CommandLine with_implied_flags(const CommandLine& line, const Shapes& sizes, int64_t ranks) {
    const Options& o = line.options;
    std::vector<std::string> flags;
    if (o.lora > 0 || o.dpo > 0) {
        flags = tuning_flags(o);
        if (!is_given(line, "--steps")) flags.emplace_back("--epochs=3");
    }
    if (o.patience > 0 && !o.output.empty()) flags.emplace_back("--keep-best=1");
    if (const std::optional<int64_t> T = o.seq_len ? std::nullopt : masked_row_length(o)) {
        notice("using -t {}, the length of the masked shards' rows", *T);
        flags.push_back(fmt::format("--seq-len={}", *T));
    }
    return with_recipe(with_defaults(line, flags), sizes, ranks);
}

}  // namespace llmc
