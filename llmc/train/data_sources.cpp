#include "llmc/train/data_sources.h"

#include <algorithm>
#include <set>

#include "llmc/data/documents.h"
#include "llmc/train/tokenizer_choice.h"

namespace llmc {
namespace {

void add_paths(std::vector<std::string>& to, const std::vector<std::string>& paths) {
    to.insert(to.end(), paths.begin(), paths.end());
}

// A source's files, each on its side.
struct SourceFiles {
    Input train;
    std::optional<Input> validation{};
    TextFiles documents{};  // of `train`, if that is text
    bool draws = false;     // its validation is drawn from those
};

// With SplitRule::AsMatched, `**` is `*`, and a name says nothing.
Input list_as_matched(const char* flag, const std::string& pattern) {
    std::string flat = pattern;
    for (size_t at = 0; !exists(pattern) && (at = flat.find("**")) != std::string::npos;) flat.erase(at, 1);
    Input input{flag, pattern, {}};
    for (const std::string& path : expand_glob(flat)) input.files.push_back({path});
    return input;
}

// A source of shards in a mix is validated where "val" takes the place of its pattern's last "train".
std::optional<std::string> sibling_pattern(std::string pattern) {
    const size_t word = pattern.rfind("train");
    if (word == std::string::npos || expand_glob(pattern.replace(word, 5, "val")).empty()) return std::nullopt;
    return pattern;
}

class SourceOpener {
public:
    SourceOpener(const RunConfig& run, const Options& recorded, Tokenizer& tokenizer)
        : run_(run), o_(run.options), tokenizer_(tokenizer), V_(run.layout.shape().vocabulary) {
        // A run that goes on in another folder is told where llm.c's default is, which is not to be given -j.
        given_ = o_.val_data && (recorded.val_data || !ends_with(*o_.val_data, std::string("/") + kDefaultValData));
    }

    DataSources open();

private:
    bool mixes() const { return !o_.mix.empty(); }
    const char* train_flag() const { return mixes() ? "--mix" : "-i"; }
    std::string validation_pattern() const { return o_.val_data.value_or(kDefaultValData); }
    bool needs_validation() const { return validates(o_) || o_.overfit; }

    Input list(const char* flag, const std::string& pattern, bool as_matched);
    std::optional<Source> source_as_it_began(const MixFlag& flag);
    SourceFiles choose_files(const std::string& pattern, std::optional<Input>& given);
    void drop_held_out_copies(SourceFiles& files, const std::optional<Input>& given);
    Source open_source(const MixFlag& flag, const SourceFiles& files);
    void add_validation(Source& source, std::optional<Input> files, bool as_matched);
    Corpus open_validation(const Input& input, bool as_matched);

    const RunConfig& run_;
    const Options& o_;
    Tokenizer& tokenizer_;
    int64_t V_;
    bool given_;  // -j
    TextSplit split_;
    DataSources result_;
    std::vector<std::string> listed_;
};

Input SourceOpener::list(const char* flag, const std::string& pattern, bool as_matched) {
    Input input = as_matched ? list_as_matched(flag, pattern) : Input{flag, pattern, {}};
    if (input.files.empty() || is_folder(pattern)) input = list_input(flag, pattern);
    add_paths(listed_, input.paths());
    add_paths(result_.files.skipped, input.skipped);
    return input;
}

// The source under SplitRule::AsMatched, if the checkpoint's run was trained on just that.
std::optional<Source> SourceOpener::source_as_it_began(const MixFlag& flag) try {
    const RunRecord* record = record_of(run_);
    if (!run_.resumed || (record && record->order.split_rule != SplitRule::AsMatched)) return std::nullopt;
    const Input input = list_as_matched(train_flag(), flag.pattern);
    if (input.files.empty() || (!record && is_text(input))) return std::nullopt;

    Source source{flag.pattern, flag.weight, open_corpus(input, V_, tokenizer_)};
    if (source.train.is_text() && (mixes() || !given_)) {
        TextFiles one{{flag.pattern, 0, source.train.shards()[0]}};
        TextSplit split;
        split.draw(one);
        source.train = Corpus(input.flag, {split.training_part(input, one)}, V_);
        source.validation = Corpus(input.flag, split.validation_part(input, one), V_);
    }
    if (record && !o_.overfit) {
        const std::vector<uint64_t> prints = source.train.fingerprints();
        const std::set<uint64_t> now(prints.begin(), prints.end()), then(record->shards.begin(), record->shards.end());
        if (mixes() ? !std::includes(then.begin(), then.end(), now.begin(), now.end()) : now != then)
            return std::nullopt;
    }
    add_paths(result_.files.trained, input.paths());
    if (source.validation) result_.files.ends_validated.push_back(flag.pattern);
    return source;
} catch (const Error&) {
    return std::nullopt;  // the other rule reads this input, or says what is wrong with it
}

// `given` is -j, which loses the source's files if it is the wider pattern.
SourceFiles SourceOpener::choose_files(const std::string& pattern, std::optional<Input>& given) {
    SourceFiles files{list(train_flag(), pattern, false)};
    Input& train = files.train;
    // llm.c allows one pattern of shards for both flags.
    const bool shares_shards = given && !is_folder(pattern) && !is_text(train) && same_files(train, *given);
    const Input test = train.take(Split::Test);
    const Input named = shares_shards ? Input{} : train.take(Split::Validation);
    if (train.files.empty()) {
        fail(
            "{} '{}' has nothing to train on, because {} is named as a held-out split; add a training file, or name "
            "this one alone to train on it",
            train.flag, pattern, describe_files((test.files.empty() ? named : test).paths()));
    }
    if (given) {
        *given = shares_shards ? Input{given->flag, given->pattern, train.files} : held_out_part(*given);
        keep_apart(train, *given);
    }
    if (!named.files.empty() && (mixes() || !given_)) files.validation = named;
    if (!is_text(train)) return files;

    require_prose(train);
    files.documents = read_documents(train, tokenizer_);
    files.draws = !files.validation && (mixes() || !given_);
    split_.hold_out(test);
    split_.hold_out(named);
    return files;
}

// A copy of a held-out text is held out too. As with shards, -j may still be the very text that is trained on.
void SourceOpener::drop_held_out_copies(SourceFiles& files, const std::optional<Input>& given) {
    const auto drop = [&](const TextSplit& split) {
        TextFiles kept;
        std::copy_if(files.documents.begin(), files.documents.end(), std::back_inserter(kept),
                     [&](const TextFile& document) { return !split.is_held_out(document); });
        if (!kept.empty()) files.documents = kept;
        return !kept.empty();
    };
    if (!drop(split_)) {
        fail("{} '{}' has nothing to train on, because '{}' has the same text as a held-out file; give it other text",
             files.train.flag, files.train.pattern, files.documents[0].path);
    }
    if (!given) return;
    TextSplit of_given;
    of_given.hold_out(*given);
    drop(of_given);
}

Source SourceOpener::open_source(const MixFlag& flag, const SourceFiles& files) {
    const Input& train = files.train;
    FileUse& use = result_.files;
    if (files.documents.empty()) {
        add_paths(use.trained, train.paths());
        require_same_tokenizer(run_, tokenizer_, train);
        return {flag.pattern, flag.weight, open_corpus(train, V_, tokenizer_)};
    }
    require_models_own(run_, tokenizer_);
    Source source{flag.pattern, flag.weight, Corpus(train.flag, {split_.training_part(train, files.documents)}, V_)};
    if (files.draws) {
        source.validation = Corpus(train.flag, split_.validation_part(train, files.documents), V_);
        source.spreads_validation = files.documents.front().content != files.documents.back().content;
    }
    for (const TextFile& document : files.documents) {
        const int64_t trained = split_.trained_tokens(document);
        if (trained > 0) use.trained.push_back(document.path);
        if (files.draws && trained < document.tokens.tokens)
            (trained > 0 ? use.ends_validated : use.validated).push_back(document.path);
    }
    return source;
}

Corpus SourceOpener::open_validation(const Input& input, bool as_matched) {
    if (!as_matched) {
        require_prose(input);
        require_same_tokenizer(run_, tokenizer_, input);
    }
    add_paths(result_.files.validated, input.paths());
    return open_corpus(input, V_, tokenizer_);
}

// `files` are those that -j or their names give to the source, if there are any.
void SourceOpener::add_validation(Source& source, std::optional<Input> files, bool as_matched) {
    if (source.validation || !needs_validation()) return;
    if (!files && mixes()) {
        const std::optional<std::string> sibling = sibling_pattern(source.pattern);
        if (!sibling) {
            return notice(
                "--mix '{}' is not validated: its shards need \"train\" in their pattern, and others with \"val\" "
                "there",
                source.pattern);
        }
        files = list("--mix", *sibling, as_matched);
    } else if (!files) {
        if (!o_.overfit && !exists(validation_pattern())) return notice("no validation, because -j is not given");
        files = list("-j", validation_pattern(), as_matched);
    }
    source.validation = open_validation(*files, as_matched);
    source.spreads_validation = !as_matched && source.validation->is_text() && files->files.size() > 1;
}

DataSources SourceOpener::open() {
    // -a 1 trains on the validation data, and needs -i only if that comes from it. A checkpoint records the default -i
    // even if it was never read.
    const bool reads_train = !o_.overfit || (o_.train_data && !given_ && !ends_with(*o_.train_data, kDefaultTrainData));
    std::vector<MixFlag> flags = o_.mix;
    if (!mixes() && reads_train) flags.push_back({o_.train_data.value_or(kDefaultTrainData), 1});

    std::vector<std::optional<Source>> begun(flags.size());
    std::transform(flags.begin(), flags.end(), begun.begin(), [&](const MixFlag& f) { return source_as_it_began(f); });
    const bool as_matched = reads_train ? std::any_of(begun.begin(), begun.end(), [](auto& s) { return s.has_value(); })
                                        : record_of(run_) && record_of(run_)->order.split_rule == SplitRule::AsMatched;
    if (as_matched) result_.rule = SplitRule::AsMatched;

    // The files of -j are held out even while validation is off, so that -v does not change the training data.
    std::optional<Input> given;
    if (!reads_train || (given_ && (needs_validation() || !expand_glob(*o_.val_data).empty())))
        given = list("-j", validation_pattern(), as_matched);
    if (!reads_train) {
        const Corpus corpus = open_validation(held_out_part(*given), as_matched);
        result_.sources.push_back({"", 1, corpus, corpus});
    }

    // Every source has its say in the split before any is cut, since two sources may hold the same text.
    std::vector<SourceFiles> files(flags.size());
    for (size_t s = 0; s < flags.size(); s++) {
        if (!begun[s]) files[s] = choose_files(flags[s].pattern, given);
    }
    for (SourceFiles& source : files) {
        if (!source.documents.empty()) drop_held_out_copies(source, given);
    }
    for (SourceFiles& source : files) {
        if (source.draws) split_.draw(source.documents);
    }
    for (size_t s = 0; s < flags.size(); s++) {
        Source& source = result_.sources.emplace_back(begun[s] ? *begun[s] : open_source(flags[s], files[s]));
        files[s].documents.clear();
        add_validation(source, given && !mixes() ? given : files[s].validation, begun[s].has_value());
    }
    if (given && mixes() && validates(o_)) result_.validation = open_validation(*given, as_matched);

    FileUse& use = result_.files;
    if (o_.overfit) {
        result_.sources[0].train = *result_.sources[0].validation;
        use.trained = use.validated;
        add_paths(use.trained, use.ends_validated);
    }
    std::set<std::string> used;
    for (const auto* paths : {&use.trained, &use.validated}) {
        for (const std::string& path : *paths) used.insert(real_path(path));
    }
    std::copy_if(listed_.begin(), listed_.end(), std::back_inserter(use.held_out),
                 [&](const std::string& path) { return used.insert(real_path(path)).second; });
    return std::move(result_);
}

}  // namespace

const RunRecord* record_of(const RunConfig& run) {
    return run.resumed && !run.resumed->state.from_llmc ? &run.resumed->state.record : nullptr;
}

std::vector<std::pair<const char*, std::string>> FileUse::rows() const {
    std::vector<std::pair<const char*, std::string>> rows;
    const auto add = [&](const char* name, const char* before, std::vector<std::string> paths, const char* after) {
        std::sort(paths.begin(), paths.end());
        if (!paths.empty()) rows.emplace_back(name, before + describe_files(paths) + after);
    };
    add("train", "", trained, "");
    add("validate", "", validated, "");
    add("validate", "the end of ", ends_validated, "");
    add("left out", "", held_out, "");
    add("skipped", "", skipped, ", of other kinds");
    return rows;
}

DataSources open_sources(const RunConfig& run, const Options& recorded, Tokenizer& tokenizer) {
    return SourceOpener(run, recorded, tokenizer).open();
}

Corpus open_to_score(const RunConfig& run, const char* flag, const std::string& pattern, Tokenizer& tokenizer) {
    const Input listed = list_input(flag, pattern), input = held_out_part(listed);
    require_prose(input);
    require_same_tokenizer(run, tokenizer, input);
    if (const size_t all = listed.files.size() + listed.skipped.size(); input.files.size() < all) {
        notice("scoring {} of the {} files in '{}': {}", input.files.size(), all, pattern,
               describe_files(input.paths()));
    }
    Corpus corpus = open_corpus(input, run.layout.shape().vocabulary, tokenizer);
    for (const TokenShard& shard : corpus.shards()) {
        if (!shard.holds_pairs) continue;
        fail_usage(
            "{} '{}' holds preference pairs, whose loss depends on a run's reference model; training with --dpo "
            "reports it for the pairs of -j",
            flag, shard.path);
    }
    return corpus;
}

}  // namespace llmc
