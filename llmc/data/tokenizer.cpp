#include "llmc/data/tokenizer.h"

#include <algorithm>

#include "llmc/base/bin_header.h"
#include "llmc/base/error.h"
#include "llmc/data/corpus.h"

namespace llmc {
namespace {

constexpr int32_t kGpt2EndOfText = 50256;
constexpr int64_t kLongestRecord = 256;

}  // namespace

Tokenizer Tokenizer::from_file(const std::string& path, int64_t V) {
    const File file = File::open_to_read(path);
    const BinHeader header = read_header(file, Magic::Tokenizer, "give --tokenizer llm.c's gpt2_tokenizer.bin");
    const int32_t version = header[1], count = header[2];
    Tokenizer tokenizer;
    tokenizer.end_of_text_ = version == 1 ? kGpt2EndOfText : header[3];
    if ((version != 1 && version != 2) || tokenizer.end_of_text_ < 0 || tokenizer.end_of_text_ >= count) {
        fail("'%s' has an unusable header (version %d, %d tokens, end of text %d); copy or download it again",
             path.c_str(), version, count, tokenizer.end_of_text_);
    }
    if (count > V) {
        fail("'%s' has %d tokens, and the model's vocabulary is %ld; give --tokenizer this model's own", path.c_str(),
             count, V);
    }
    const std::string bytes = file.read_prefix(kHeaderBytes + count * kLongestRecord);
    size_t at = kHeaderBytes;
    for (int32_t id = 0; id < count; id++) {
        const size_t length = static_cast<unsigned char>(bytes[at]);  // 0 at the end of the string
        if (length == 0 || at + 1 + length > bytes.size()) {
            fail("'%s' is truncated or damaged at token %d of %d; copy or download it again", path.c_str(), id, count);
        }
        tokenizer.tokens_.push_back(bytes.substr(at + 1, length));
        at += 1 + length;
    }
    return tokenizer;
}

Tokenizer Tokenizer::for_model(const std::string& path, int64_t V) {
    if (!path.empty()) return from_file(path, V);
    Tokenizer tokenizer;
    tokenizer.end_of_text_ = std::min(kGpt2EndOfText, int32_t(V - 1));
    if (V == kByteVocabulary) {
        for (int byte = 0; byte < tokenizer.end_of_text_; byte++) tokenizer.tokens_.emplace_back(1, char(byte));
        tokenizer.tokens_.emplace_back("<|endoftext|>");
        return tokenizer;
    }
    try {
        if (exists(kDefaultPath)) return from_file(kDefaultPath, V);
        notice("samples will show token ids: there is no %s here, and no --tokenizer", kDefaultPath);
    } catch (const Error& error) {
        notice("samples will show token ids: %s", error.what());
    }
    return tokenizer;
}

std::string Tokenizer::decode(int32_t token) const {
    return size_t(token) < tokens_.size() ? tokens_[token] : std::to_string(token) + " ";
}

}  // namespace llmc
