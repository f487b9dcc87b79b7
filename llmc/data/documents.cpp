#include "llmc/data/documents.h"

#include <algorithm>

#include "llmc/base/bin_header.h"
#include "llmc/base/checksum.h"
#include "llmc/base/host.h"
#include "llmc/base/text.h"

namespace llmc {
namespace {

constexpr int64_t kMostDrawnTokens = 1 << 20;

// A document with more than this part of the tokens is a long text. To draw or to miss one whole would swamp the rest.
constexpr int64_t kLongTextsInCorpus = 20;

bool is_plain_text(const File& file) { return !ends_with(file.path(), ".bin") && !recognise(file); }

// Part of the checkpoint format, since it decides the split.
uint64_t content_of(const std::string& text) { return Checksum().add(text.data(), int64_t(text.size())).value(); }

void require_text_within_limit(const Input& input) {
    int64_t bytes = 0;
    for (const InputFile& file : input.files) bytes += File::open_to_read(file.path).size();
    if (bytes <= kMaxTextBytes) return;
    fail("{} '{}' is {} of text, and the limit is {}; make shards of it with `gpt2tool prepare`", input.flag,
         input.pattern, format_bytes(bytes), format_bytes(kMaxTextBytes));
}

TokenShard shard_in_memory(const std::string& name, std::string bytes, int64_t token_bytes) {
    const int64_t tokens = int64_t(bytes.size()) / token_bytes;
    return {name, tokens, token_bytes, std::make_shared<const std::string>(std::move(bytes))};
}

// The first `length(document)` tokens of each document, end to end.
template <class Length>
TokenShard join_beginnings(const std::string& name, const TextFiles& documents, Length length) {
    const int64_t token_bytes = documents[0].tokens.token_bytes;
    int64_t tokens = 0;
    for (const TextFile& document : documents) tokens += length(document);
    std::string bytes;
    bytes.reserve(tokens * token_bytes);
    for (const TextFile& document : documents) bytes.append(*document.tokens.text, 0, length(document) * token_bytes);
    return shard_in_memory(name, std::move(bytes), token_bytes);
}

TextFiles without_repeats(TextFiles sorted) {
    const auto are_equal = [](const TextFile& a, const TextFile& b) { return a.content == b.content; };
    sorted.erase(std::unique(sorted.begin(), sorted.end(), are_equal), sorted.end());
    return sorted;
}

}  // namespace

bool is_text(const Input& input) {
    const std::string *text = nullptr, *other = nullptr;
    for (const InputFile& file : input.files)
        (is_plain_text(File::open_to_read(file.path)) ? text : other) = &file.path;
    if (text && other) {
        fail("{} matches both text ('{}') and {} ('{}'); narrow the pattern", input.flag, *text,
             describe_kind(File::open_to_read(*other)), *other);
    }
    return text != nullptr;
}

void require_prose(const Input& input) {
    for (const InputFile& file : input.files) {
        if (!is_table(file.path)) continue;
        fail(
            "{} '{}' holds records, and as plain text their keys, quotes and separators would count too; `gpt2tool "
            "prepare '{}' -o data` makes shards of them (add --format text to keep the markup)",
            input.flag, file.path, is_folder(input.pattern) ? input.pattern : file.path);
    }
}

TextFiles read_documents(const Input& input, Tokenizer& tokenizer) {
    require_text_within_limit(input);
    const int64_t token_bytes = tokenizer.size() > 1 << 16 ? 4 : 2;
    TextFiles documents;
    int64_t spelled_out = 0;
    for (const std::string& path : input.paths()) {
        const std::string text = read_text(File::open_to_read(path));
        if (text.empty() && input.files.size() == 1)
            fail("{} '{}' is empty; give it a file with text", input.flag, path);
        const std::vector<int32_t> ids = tokenizer.encode(text, fmt::format("{} '{}'", input.flag, path));
        std::string bytes;
        bytes.reserve((ids.size() + 2) * token_bytes);
        const auto append = [&](int32_t id) { bytes.append(reinterpret_cast<const char*>(&id), token_bytes); };
        const int32_t start = tokenizer.document_start(), end = tokenizer.end_of_text();
        if (start == end || ids.empty() || ids.front() != start) append(start);
        std::for_each(ids.begin(), ids.end(), append);
        if (start != end && (ids.empty() || ids.back() != end)) append(end);
        documents.push_back({path, content_of(text), shard_in_memory(path, std::move(bytes), token_bytes)});
        spelled_out += tokenizer.count_spelled_end_of_text(text);
    }
    tokenizer.warn_of_spelled_end_of_text(spelled_out, fmt::format("{} '{}'", input.flag, input.pattern));
    return documents;
}

TokenShard join(const Input& input, const TextFiles& documents) { return TextSplit().training_part(input, documents); }

Corpus open_corpus(const Input& input, int64_t V, Tokenizer& tokenizer) {
    if (is_text(input)) return {input.flag, {join(input, read_documents(input, tokenizer))}, V};
    Corpus shards(input.flag, input.paths(), V, tokenizer);
    shards.watch_ahead();
    return shards;
}

void TextSplit::hold_out(const Input& input) {
    for (const std::string& path : input.paths()) {
        const File file = File::open_to_read(path);
        if (is_plain_text(file) && file.size() <= kMaxTextBytes) trained_tokens_[content_of(read_text(file))] = 0;
    }
}

// Each long text gives its share from its end. The others give theirs as whole documents, the lowest checksums first.
void TextSplit::draw(TextFiles& documents) {
    std::stable_sort(documents.begin(), documents.end(),
                     [](const TextFile& a, const TextFile& b) { return a.content < b.content; });
    const TextFiles distinct = without_repeats(documents);
    int64_t total = 0;
    for (const TextFile& document : distinct) total += document.tokens.tokens;
    const int64_t wanted = std::min(total / 10, kMostDrawnTokens);
    const auto is_long = [&](const TextFile& document) { return document.tokens.tokens * kLongTextsInCorpus > total; };

    int64_t drawn = 0;
    for (const TextFile& document : distinct) {
        if (!is_long(document)) continue;
        const int64_t length = document.tokens.tokens, end = length * wanted / total;
        trained_tokens_[document.content] = std::min(trained_tokens(document), length - end);
        drawn += end;
    }
    for (const TextFile& document : distinct) {
        if (is_long(document) || document.tokens.tokens == 1) continue;
        if (drawn > 0 && drawn + document.tokens.tokens / 2 >= wanted) break;
        trained_tokens_[document.content] = 0;
        drawn += document.tokens.tokens;
    }
}

int64_t TextSplit::trained_tokens(const TextFile& document) const {
    const auto found = trained_tokens_.find(document.content);
    return found == trained_tokens_.end() ? document.tokens.tokens : found->second;
}

TokenShard TextSplit::training_part(const Input& input, const TextFiles& documents) const {
    return join_beginnings(input.pattern, documents,
                           [&](const TextFile& document) { return trained_tokens(document); });
}

std::vector<TokenShard> TextSplit::validation_part(const Input& input, const TextFiles& sorted) const {
    const TextFiles distinct = without_repeats(sorted);
    std::vector<TokenShard> shards{join_beginnings(input.pattern, distinct, [&](const TextFile& document) {
        return is_held_out(document) ? document.tokens.tokens : 0;
    })};
    for (const TextFile& document : distinct) {
        const TokenShard& whole = document.tokens;
        const int64_t trained = trained_tokens(document);
        if (trained == 0 || trained == whole.tokens) continue;
        shards.push_back(
            shard_in_memory(document.path, whole.text->substr(trained * whole.token_bytes), whole.token_bytes));
    }
    if (shards[0].tokens == 0 && shards.size() > 1) shards.erase(shards.begin());
    return shards;
}

}  // namespace llmc
