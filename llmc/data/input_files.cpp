#include "llmc/data/input_files.h"

#include <algorithm>
#include <functional>
#include <set>

#include "llmc/base/bin_header.h"
#include "llmc/base/error.h"
#include "llmc/tokenizer/tokenizer.h"

namespace llmc {
namespace {

// The words that Hugging Face's `datasets` takes for splits.
constexpr std::pair<std::string_view, Split> kSplitWords[] = {
    {"train", Split::Train},      {"training", Split::Train}, {"validation", Split::Validation},
    {"valid", Split::Validation}, {"dev", Split::Validation}, {"val", Split::Validation},
    {"test", Split::Test},        {"testing", Split::Test},   {"eval", Split::Test},
    {"evaluation", Split::Test}};

// The non-empty parts of a text between any of the separators.
std::vector<std::string> parts_of(const std::string& text, const char* separators) {
    std::vector<std::string> parts;
    for (size_t at = 0, end = 0; (at = text.find_first_not_of(separators, end)) != std::string::npos;) {
        end = text.find_first_of(separators, at);
        parts.push_back(text.substr(at, end - at));
    }
    return parts;
}

std::string lower_case(std::string text) {
    for (char& c : text) c = char(tolower(static_cast<unsigned char>(c)));
    return text;
}

// `suffixes` are separated by spaces.
bool has_suffix(const std::string& name, const char* suffixes) {
    const std::vector<std::string> all = parts_of(suffixes, " ");
    return std::count(all.begin(), all.end(), lower_case(name.substr(std::min(name.rfind('.'), name.size())))) > 0;
}

// Runs of letters. Those outside ASCII count, so that "dev" is no word of "devoir" or of "devé".
std::vector<std::string> words_of(const std::string& name) {
    std::string letters = lower_case(name);
    std::replace_if(
        letters.begin(), letters.end(), [](unsigned char c) { return c < 0x80 && !isalpha(c); }, ' ');
    return parts_of(letters, " ");
}

std::vector<Split> splits_in(const std::string& name) {
    std::vector<Split> splits;
    for (const std::string& part : words_of(name)) {
        for (const auto& [word, split] : kSplitWords) {
            if (part == word) splits.push_back(split);
        }
    }
    return splits;
}

// A name that is a split's and no more, as val-00000-of-00002.txt is. Of a shard's name the last such word counts,
// since `prepare --name test` writes test_train_000001.bin.
Split split_of_whole_name(const std::string& name) {
    const std::vector<Split> splits = splits_in(name);
    if (!splits.empty() && ends_with(name, ".bin")) return splits.back();
    const std::string stem = name.substr(0, name.find('.'));
    const std::vector<std::string> words = words_of(stem);
    const bool is_one_word = words.size() == 1 || (words.size() == 2 && words[1] == "of");
    return is_one_word && splits.size() == 1 && splits_in(stem) == splits ? splits[0] : Split::Unnamed;
}

// A whole name outweighs one that only has the word, as in train/test_cases.txt. Between equals the held-out split
// wins, because training on it is the worse mistake. A program's source, such as eval.cpp, is named for what it does.
Split split_of(std::vector<std::string> names) {
    if (has_suffix(names.back(), ".c .cc .cpp .cu .cuh .h .hpp .py .rs .go .java .js .ts .rb .sh .mk"))
        names.pop_back();
    Split whole = Split::Unnamed, partial = Split::Unnamed;
    for (const std::string& name : names) {
        whole = std::max(whole, split_of_whole_name(name));
        for (const Split split : splits_in(name)) partial = std::max(partial, split);
    }
    return whole != Split::Unnamed ? whole : partial;
}

// Folders that the user spelled out, such as /home/dev, say nothing about the files below them.
size_t spelled_out_parts(const std::string& pattern) {
    const std::vector<std::string> parts = parts_of(pattern, "/");
    if (exists(pattern)) return parts.size();
    const auto is_wild = [](const std::string& part) { return part.find_first_of("*?[") != std::string::npos; };
    return std::find_if(parts.begin(), parts.end(), is_wild) - parts.begin();
}

void name_splits(Input& input) {
    const size_t spelled_out = spelled_out_parts(input.pattern);
    for (InputFile& file : input.files) {
        const std::vector<std::string> names = parts_of(file.path, "/");
        file.split = split_of({names.begin() + int64_t(std::min(spelled_out, names.size() - 1)), names.end()});
    }

    const Split first = input.files[0].split;
    const auto is_other = [&](const InputFile& file) { return file.split != first; };
    if (std::any_of(input.files.begin(), input.files.end(), is_other)) return;
    const std::vector<std::string> typed = parts_of(input.pattern, "/");
    for (size_t i = std::max<size_t>(spelled_out, 1) - 1; i < typed.size(); i++) {
        const std::vector<Split> splits = splits_in(typed[i]);
        if (std::count(splits.begin(), splits.end(), first) == 0) continue;
        for (InputFile& file : input.files) file.split = Split::Unnamed;
    }
}

bool is_token_shard(const std::string& path) {
    const File file = File::open_to_read(path);
    return has_magic(file, Magic::Shard) || has_magic(file, Magic::WideShard) || has_magic(file, Magic::MaskedShard);
}

// What `gpt2tool prepare` would read, or what it wrote. The kinds that only it can read are taken too, so that they are
// refused and not dropped. A README is part of a folder of texts, and of no other.
std::vector<std::string> data_below(const std::string& folder, std::vector<std::string>& skipped) {
    const std::vector<std::string> of_tokenizers = Tokenizer::file_names();
    std::vector<std::string> data, texts;
    for (const std::string& path : files_below(folder)) {
        const std::string name = lower_case(file_name_of(path));
        const std::string unpacked =
            has_suffix(name, ".gz .gzip .zst .zstd .bz2 .xz .lz4") ? name.substr(0, name.rfind('.')) : name;
        const std::string stem = name.substr(0, name.find('.'));
        if (name == "metrics.jsonl" || std::count(of_tokenizers.begin(), of_tokenizers.end(), name) > 0) continue;
        if (has_suffix(unpacked, ".txt .text .md .rst")) {
            texts.push_back(path);
            if (stem != "readme" && stem != "license" && stem != "licence") data.push_back(path);
        } else if (is_table(unpacked) || has_suffix(unpacked, ".parquet .arrow .feather") ||
                   (ends_with(name, ".bin") && is_token_shard(path))) {
            data.push_back(path);
        } else {
            skipped.push_back(path);
        }
    }
    return std::includes(texts.begin(), texts.end(), data.begin(), data.end()) ? texts : data;
}

std::set<std::string> real_paths(const Input& input) {
    std::set<std::string> paths;
    for (const InputFile& file : input.files) paths.insert(real_path(file.path));
    return paths;
}

template <class Test>
Input take_if(Input& input, Test test) {
    const auto kept = std::stable_partition(input.files.begin(), input.files.end(), std::not_fn(test));
    Input taken{input.flag, input.pattern, {kept, input.files.end()}};
    input.files.erase(kept, input.files.end());
    return taken;
}

}  // namespace

bool is_table(const std::string& path) { return has_suffix(path, ".json .jsonl .ndjson .csv .tsv"); }

std::vector<std::string> Input::paths() const {
    std::vector<std::string> paths(files.size());
    std::transform(files.begin(), files.end(), paths.begin(), [](const InputFile& file) { return file.path; });
    return paths;
}

bool Input::has(Split split) const {
    return std::any_of(files.begin(), files.end(), [&](const InputFile& file) { return file.split == split; });
}

Input Input::take(Split split) {
    return take_if(*this, [&](const InputFile& file) { return file.split == split; });
}

Input list_input(const char* flag, const std::string& pattern) {
    Input input{flag, pattern, {}};
    const bool reaches_every_depth = pattern.find("**") != std::string::npos && !exists(pattern);
    for (const std::string& match : expand_glob(pattern)) {
        if (!is_folder(match)) {
            input.files.push_back({match});
        } else if (!reaches_every_depth) {
            for (const std::string& path : data_below(match, input.skipped)) input.files.push_back({path});
        }
    }
    if (reaches_every_depth) {  // links may lead to a file twice
        std::set<std::string> seen;
        std::vector<InputFile> once;
        std::copy_if(input.files.begin(), input.files.end(), std::back_inserter(once),
                     [&](const InputFile& file) { return seen.insert(real_path(file.path)).second; });
        input.files = once;
    }
    if (input.files.empty() && is_folder(pattern)) {
        fail(
            "{} '{}' is a folder with no token shard and no .txt, .text, .md or .rst file; name other kinds, as in "
            "'{}/**/*.py'",
            flag, pattern, pattern.substr(0, pattern.find_last_not_of('/') + 1));
    }
    if (input.files.empty()) fail("{} '{}' matches no file; give {} token shards or plain text", flag, pattern, flag);
    name_splits(input);
    return input;
}

Input held_out_part(Input input) {
    if (input.has(Split::Validation)) input.take(Split::Test);
    if (input.has(Split::Validation) || input.has(Split::Test)) input.take(Split::Train);
    return input;
}

bool same_files(const Input& a, const Input& b) { return real_paths(a) == real_paths(b); }

void keep_apart(Input& train, Input& validation) {
    const std::set<std::string> trained = real_paths(train), validated = real_paths(validation);
    if (trained == validated) return;
    const bool validation_is_wider = std::includes(validated.begin(), validated.end(), trained.begin(), trained.end());
    take_if(validation_is_wider ? validation : train, [&](const InputFile& file) {
        return (validation_is_wider ? trained : validated).count(real_path(file.path)) > 0;
    });
}

std::string describe_files(const std::vector<std::string>& paths) {
    constexpr size_t kMostShown = 5;
    std::string text;
    for (size_t i = 0; i < std::min(paths.size(), kMostShown); i++)
        text += fmt::format("{}'{}'", i > 0 ? ", " : "", paths[i]);
    return paths.size() > kMostShown ? fmt::format("{} and {} more", text, paths.size() - kMostShown) : text;
}

}  // namespace llmc
