#include "llmc/tokenizer/encoder.h"

#include <utf8proc.h>

#include <algorithm>
#include <queue>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/base/text.h"

namespace llmc {
namespace {

constexpr size_t kMostCachedWords = 1 << 18, kLongestCachedWord = 64;

uint64_t pair_key(int32_t left, int32_t right) { return uint64_t(left) << 32 | uint32_t(right); }

// Characters that this system's Unicode tables lack, so that it cannot tell whether they are letters or marks. The
// ranges left out will never hold either, and what comes to the emoji blocks is a symbol.
std::string unknown_characters(const std::vector<std::string>& patterns) {
    const bool asks_for_symbols = std::any_of(patterns.begin(), patterns.end(), [](const std::string& pattern) {
        return pattern.find("{S") != std::string::npos || pattern.find("{C") != std::string::npos;
    });
    return fmt::format("[^{}{}]", R"(\x00-\x7f\P{Cn}\x{fdd0}-\x{fdef}\x{fffe}\x{ffff}\x{40000}-\x{10ffff})",
                       asks_for_symbols ? "" : R"(\x{1f000}-\x{1faff})");
}

}  // namespace

Encoder::Encoder(const Vocabulary& vocabulary, std::string origin, bool special_tokens)
    : vocabulary_(vocabulary), origin_(std::move(origin)), special_tokens_(special_tokens) {
    const auto refuse = [&](const std::string& feature) {
        fail("'{}' uses {}, which this program cannot apply; tokenize the text with `gpt2tool prepare`", origin_,
             feature);
    };
    if (!vocabulary.cannot_encode.empty()) refuse(vocabulary.cannot_encode);
    if (special_tokens && !vocabulary.cannot_encode_special.empty()) refuse(vocabulary.cannot_encode_special);
    for (const std::string& pattern : vocabulary.patterns) {
        if (patterns_.emplace_back(pattern, origin_).may_match_nothing())
            refuse("a regex that can match an empty text");
    }
    if (vocabulary.normal_form && !vocabulary.text_as_it_is) normalizer_.emplace(*vocabulary.normal_form, origin_);
    const bool asks_for_classes =
        std::any_of(vocabulary.patterns.begin(), vocabulary.patterns.end(),
                    [](const std::string& pattern) { return pattern.find('\\') != std::string::npos; });
    if ((normalizer_ || asks_for_classes) && !vocabulary.text_as_it_is)
        unknown_characters_.emplace(unknown_characters(vocabulary.patterns), origin_);
    before_normalizing_ = added_tokens(false);
    after_normalizing_ = added_tokens(true);

    const std::vector<std::string>& pieces = vocabulary.merges ? vocabulary.pieces : vocabulary.tokens;
    for (size_t id = 0; id < pieces.size(); id++) {
        if (!pieces[id].empty() && (vocabulary.merges || vocabulary.roles[id] == Vocabulary::Role::Ordinary))
            ids_[pieces[id]] = int32_t(id);
    }
    for (size_t rank = 0; vocabulary.merges && rank < vocabulary.merges->size(); rank++) {
        const auto [left, right] = (*vocabulary.merges)[rank];
        const auto joined = ids_.find(pieces[left] + pieces[right]);
        if (joined != ids_.end()) merges_[pair_key(left, right)] = {int32_t(rank), joined->second};
    }
}

Encoder::AddedTokens Encoder::added_tokens(bool is_normalized) {
    AddedTokens added;
    std::vector<std::string> names;
    bool any_is_wanted = false;
    for (int32_t id = 0; id < int32_t(vocabulary_.tokens.size()); id++) {
        const std::string& name = vocabulary_.tokens[id];
        if (name.empty() || vocabulary_.roles[id] == Vocabulary::Role::Ordinary) continue;
        if ((vocabulary_.normalized_tokens.count(id) > 0) != is_normalized) continue;
        names.push_back(is_normalized ? normalized(name) : name);
        added.ids.emplace(names.back(), id);
        any_is_wanted |= special_tokens_ || vocabulary_.roles[id] == Vocabulary::Role::Literal;
    }
    if (any_is_wanted) added.pattern.emplace(any_of(names), origin_);
    return added;
}

// A special token that stays text still hides the added tokens inside its name, as it does in `tokenizers`.
void Encoder::around(AddedTokens& added, std::string_view text,
                     const std::function<void(std::string_view)>& encode_rest) {
    const char* rest = text.data();
    const auto encode_up_to = [&](const char* end) {
        if (end > rest) encode_rest({rest, size_t(end - rest)});
    };
    const auto piece = [&](std::string_view part, bool is_added) {
        if (!is_added) return;
        const int32_t id = added.ids.at(std::string(part));
        if (vocabulary_.roles[id] == Vocabulary::Role::Special && !special_tokens_) return;
        encode_up_to(part.data());
        result_.push_back(id);
        rest = part.data() + part.size();
    };
    if (added.pattern) added.pattern->cut(text, piece);
    encode_up_to(text.data() + text.size());
}

void Encoder::require_known_characters(std::string_view text) {
    unknown_characters_->cut(text, [&](std::string_view part, bool is_unknown) {
        if (!is_unknown) return;
        int32_t code = 0;
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(part.data()), ssize_t(part.size()), &code);
        fail(
            "line {} has U+{:04X}, which is not in this system's Unicode tables, so its word cannot be told; remove "
            "it, or tokenize the text with `gpt2tool prepare`",
            1 + std::count(text.data(), part.data(), '\n'), code);
    });
}

std::string Encoder::normalized(std::string_view text) {
    std::string result = normalizer_ ? normalizer_->apply(text) : std::string(text);
    if (vocabulary_.normalizer_adds_space) result.insert(0, " ");
    return vocabulary_.normalizer_marks_spaces ? with_plain_spaces(result) : result;
}

std::vector<int32_t> Encoder::encode(std::string_view text, bool at_start) {
    using Prefix = Vocabulary::Prefix;
    if (unknown_characters_) require_known_characters(text);
    const auto encode_plain = [&](std::string_view part) {
        const auto* bytes = reinterpret_cast<const unsigned char*>(part.data());
        if (vocabulary_.bytes_only) return void(result_.insert(result_.end(), bytes, bytes + part.size()));
        std::string spaced;
        if (vocabulary_.splits_mark_spaces) part = spaced = with_plain_spaces(part);
        const bool has_prefix = vocabulary_.prefix_space == Prefix::Always ||
                                (vocabulary_.prefix_space == Prefix::First && at_start && result_.empty());
        if (has_prefix && part[0] != ' ') return split(" " + std::string(part), 0);
        split(part, 0);
    };
    const bool normalizes = normalizer_ || vocabulary_.normalizer_adds_space || vocabulary_.normalizer_marks_spaces;
    around(before_normalizing_, text, [&](std::string_view part) {
        if (!normalizes) return around(after_normalizing_, part, encode_plain);
        around(after_normalizing_, normalized(part), encode_plain);
    });
    return std::exchange(result_, {});
}

void Encoder::split(std::string_view text, size_t pattern) {
    if (pattern == patterns_.size()) return encode_word(text);
    patterns_[pattern].cut(text, [&](std::string_view part, bool /*matched*/) { split(part, pattern + 1); });
}

void Encoder::encode_word(std::string_view word) {
    const auto append = [&](const std::vector<int32_t>& ids) { result_.insert(result_.end(), ids.begin(), ids.end()); };
    if (vocabulary_.whole_words_first && ids_.count(word)) return result_.push_back(ids_.at(word));
    if (word.size() > kLongestCachedWord) return append(merge_bytes(word));
    if (word_cache_.size() == kMostCachedWords) word_cache_.clear();
    const auto [cached, is_new] = word_cache_.try_emplace(std::string(word));
    if (is_new) cached->second = merge_bytes(word);
    append(cached->second);
}

std::optional<Encoder::Merged> Encoder::merge_of(int32_t left, int32_t right, std::string_view joined) const {
    if (vocabulary_.merges) {
        const auto found = merges_.find(pair_key(left, right));
        return found == merges_.end() ? std::nullopt : std::optional(found->second);
    }
    const auto found = ids_.find(joined);
    return found == ids_.end() ? std::nullopt : std::optional(Merged{found->second, found->second});
}

// The parts form a linked list and their possible merges a heap, so a word of n bytes costs n log n.
std::vector<int32_t> Encoder::merge_bytes(std::string_view word) const {
    struct Part {
        int32_t id, previous, end;  // stored at the part's first byte; `end` is -1 once it has been absorbed
    };
    const auto size = int32_t(word.size());
    std::vector<Part> parts(size);
    const std::vector<int32_t>& fallback = vocabulary_.byte_fallback;
    for (int32_t at = 0, previous = -1; at < size; previous = std::exchange(at, parts[at].end)) {
        const int length = fallback.empty() ? 1 : utf8_length(word.substr(at));  // -1 inside a character
        const auto found = length > 0 ? ids_.find(word.substr(at, length)) : ids_.end();
        const auto byte = static_cast<unsigned char>(word[at]);
        if (found != ids_.end()) {
            parts[at] = {found->second, previous, at + length};
        } else if (!fallback.empty() && fallback[byte] >= 0) {
            parts[at] = {fallback[byte], previous, at + 1};
        } else {
            fail("'{}' has no token for the byte 0x{:02x}; remove that character, or use a byte-level tokenizer",
                 origin_, byte);
        }
    }

    using Candidate = std::tuple<int32_t, int32_t, int32_t, int32_t>;  // rank, start, end, merged id
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto push_candidate = [&](int32_t start) {
        if (start < 0 || parts[start].end == size) return;
        const Part& right = parts[parts[start].end];
        if (const auto merged = merge_of(parts[start].id, right.id, word.substr(start, right.end - start))) {
            candidates.emplace(merged->rank, start, right.end, merged->id);
        }
    };
    for (int32_t at = 0; at < size; at = parts[at].end) push_candidate(at);
    while (!candidates.empty()) {
        const auto [rank, start, end, id] = candidates.top();
        candidates.pop();
        Part& left = parts[start];
        if (left.end < 0 || left.end == size || parts[left.end].end != end) continue;  // one side has merged since
        parts[left.end].end = -1;
        left = {id, left.previous, end};
        if (end < size) parts[end].previous = start;
        push_candidate(left.previous);
        push_candidate(start);
    }
    std::vector<int32_t> ids;
    for (int32_t at = 0; at < size; at = parts[at].end) ids.push_back(parts[at].id);
    return ids;
}

}  // namespace llmc
