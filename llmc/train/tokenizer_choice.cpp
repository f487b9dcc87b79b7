#include "llmc/train/tokenizer_choice.h"

#include <algorithm>
#include <set>

#include "llmc/base/text.h"
#include "llmc/data/documents.h"

namespace llmc {
namespace {

// The first file of the run's data, if there is one. What is wrong with the data is reported when it is opened.
std::optional<std::string> first_data_file(const Options& options) try {
    std::optional<std::string> pattern = options.train_data ? options.train_data : options.val_data;
    if (!options.mix.empty()) pattern = options.mix[0].pattern;
    return pattern ? std::optional(list_input("", *pattern).files[0].path) : std::nullopt;
} catch (const Error&) {
    return std::nullopt;
}

// Where to look after the model's own folder: beside the first file, in the folder that was named, and here.
std::vector<std::string> data_folders(const Options& options, const std::optional<std::string>& first_file) {
    std::vector<std::string> folders;
    if (first_file) folders.push_back(folder_of(*first_file));
    if (options.train_data && is_folder(*options.train_data)) folders.push_back(*options.train_data);
    folders.emplace_back(".");
    return folders;
}

// `prepare --tokenizer bytes` writes no tokenizer, so its shards are known by their first ids, which spell UTF-8 text.
// Another tokenizer's would go past the bytes within a few words. Returns those ids, or none.
std::set<int32_t> ids_of_bytes(const std::string& path) try {
    constexpr int64_t kMostRead = 4096;
    constexpr size_t kFewestBytes = 16, kFewestDistinct = 4;
    Corpus shard("", {path}, kMaxVocabulary, Tokenizer("", {}, kByteVocabulary));
    std::vector<int32_t> words(std::min(shard.shards()[0].tokens, kMostRead));
    shard.read(0, 0, int64_t(words.size()), words.data());
    std::set<int32_t> ids;
    std::string text;
    for (const int32_t word : words) {
        const int32_t id = word & kIdBits;
        if (id >= kByteVocabulary || (id < ' ' && !isspace(id))) return {};
        if (id < kByteVocabulary - 1) text += char(id);
        ids.insert(id);
    }
    // The shard may begin inside a character.
    for (size_t at = 0, skipped = 0; at < text.size();) {
        const int length = utf8_length(std::string_view(text).substr(at));
        if (length == 0) break;
        if (length < 0 && (at > skipped || ++skipped > 3)) return {};
        at += std::max(length, 1);
    }
    return text.size() >= kFewestBytes && ids.size() >= kFewestDistinct ? ids : std::set<int32_t>();
} catch (const Error&) {
    return {};
}

// One tokenizer may have tokens added after the other's last, which is its end of text.
bool agree(const Tokenizer& a, const Tokenizer& b) {
    const auto shared = int32_t(std::min(a.size(), b.size()));
    if (a.size() != b.size() && (a.size() < b.size() ? a : b).end_of_text() != shared - 1) return false;
    for (int32_t id = 0; id < shared; id++) {
        if (a.decode(id) != b.decode(id)) return false;
    }
    return true;
}

// The tokenizer that made a shard, if that is known and is not the model's.
std::optional<std::string> other_maker_of(const std::string& shard, const Tokenizer& tokenizer, int64_t V) {
    constexpr int64_t kGpt2Vocabulary = 50257, kPaddedGpt2Vocabulary = 50304;
    if (const std::set<int32_t> ids = ids_of_bytes(shard); !ids.empty()) {
        const auto reads_alike = [&](int32_t id) {
            return id == kByteVocabulary - 1 ? id == tokenizer.end_of_text()
                                             : tokenizer.decode(id) == std::string(1, char(id));
        };
        const bool differs = tokenizer.size() == 0 ? V == kGpt2Vocabulary || V == kPaddedGpt2Vocabulary
                                                   : !std::all_of(ids.begin(), ids.end(), reads_alike);
        return differs ? std::optional<std::string>("bytes") : std::nullopt;
    }
    std::optional<std::string> other;
    for (const char* name : {Tokenizer::kJsonName, Tokenizer::kBinName}) try {
            const Tokenizer beside(folder_of(shard) + "/" + name, {}, kMaxVocabulary);
            if (tokenizer.size() == 0 ? int64_t(beside.size()) <= V : agree(beside, tokenizer)) return std::nullopt;
            other = beside.describe();
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a missing or unusable file tells nothing
        }
    return other;
}

}  // namespace

int64_t vocabulary_to_draw(const Options& options) {
    const std::optional<std::string> first_file = first_data_file(options);
    if (options.tokenizer.empty() && first_file && !ids_of_bytes(*first_file).empty()) return kByteVocabulary;
    return int64_t(Tokenizer(options.tokenizer, data_folders(options, first_file), kMaxVocabulary).size());
}

Tokenizer find_tokenizer(const RunConfig& run) {
    std::vector<std::string> folders = data_folders(run.options, first_data_file(run.options));
    if (run.start.base && !run.start.base->path.empty())
        folders.insert(folders.begin(), folder_of(run.start.base->path));
    if (run.file) folders.insert(folders.begin(), folder_of(run.file->path));
    return {run.options.tokenizer, folders, run.layout.shape().vocabulary, run.options.special_tokens};
}

void require_models_own(const RunConfig& run, const Tokenizer& tokenizer) {
    // Models pad their vocabulary by a few hundred rows.
    const int64_t V = run.layout.shape().vocabulary, tokens = int64_t(tokenizer.size());
    if (!run.file || run.resumed || tokens == 0 || V - tokens < 1024) return;
    if (Tokenizer("", {folder_of(run.file->path)}, V).has_tokens_of(tokenizer)) return;
    fail(
        "the tokenizer '{}' has {} tokens, and '{}' was trained with one of {}; prepare the data with the model's own, "
        "or put this one beside the model if it is that",
        tokenizer.describe(), tokens, run.file->path, V);
}

void require_same_tokenizer(const RunConfig& run, const Tokenizer& tokenizer, const Input& input) {
    require_models_own(run, tokenizer);
    if (is_text(input)) return;
    const int64_t V = run.layout.shape().vocabulary;
    std::set<std::string> folders;
    for (const std::string& path : input.paths()) {
        if (!folders.insert(folder_of(path)).second) continue;
        const std::optional<std::string> other = other_maker_of(path, tokenizer, V);
        if (!other) continue;
        const std::string own = tokenizer.size() > 0
                                    ? fmt::format("'{}'", tokenizer.describe())
                                    : fmt::format("one of {} tokens{}", V, V == 50257 ? ", GPT-2's" : "");
        fail(
            "{} '{}' was made with the tokenizer '{}', and the model's is {}; prepare the data again with the model's, "
            "in a folder of its own",
            input.flag, path, *other, own);
    }
}

}  // namespace llmc
