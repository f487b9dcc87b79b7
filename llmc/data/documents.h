// Plain text as documents, and their split into training and validation.
#pragma once
#include <map>

#include "llmc/data/corpus.h"
#include "llmc/data/input_files.h"

namespace llmc {

// Text is held in memory, at two bytes a token, or four if the tokenizer has over 65,536.
constexpr int64_t kMaxTextBytes = int64_t{1} << 30;

// One file: the end-of-text token, and then its text.
struct TextFile {
    std::string path;
    uint64_t content;  // the checksum of its text
    TokenShard tokens;
};
using TextFiles = std::vector<TextFile>;

// False for token shards. Fails if there are some of each.
bool is_text(const Input& input);

// Fails on JSON and tables, whose markup is no text to learn.
void require_prose(const Input& input);

TextFiles read_documents(const Input& input, Tokenizer& tokenizer);

// The documents end to end, under the input's name.
TokenShard join(const Input& input, const TextFiles& documents);

// All of an input's shards, or all of its text.
Corpus open_corpus(const Input& input, int64_t V, Tokenizer& tokenizer);

// How much of each document may be trained on. It knows documents by their content alone, so equal ones fare alike,
// whatever their names, and in whichever source they are.
class TextSplit {
public:
    // Holds out the whole of each text among these files.
    void hold_out(const Input& input);
    bool is_held_out(const TextFile& document) const { return trained_tokens(document) == 0; }

    // Holds out a tenth of the documents' tokens, or about 2^20 if that is less, and sorts them by content.
    void draw(TextFiles& documents);

    TokenShard training_part(const Input& input, const TextFiles& documents) const;

    // The whole documents as one shard, then the end of each long one. Of equal documents it has one.
    std::vector<TokenShard> validation_part(const Input& input, const TextFiles& sorted) const;

    int64_t trained_tokens(const TextFile& document) const;

private:
    std::map<uint64_t, int64_t> trained_tokens_;  // of each document that is not trained on whole
};

}  // namespace llmc
