#include <numeric>
#include <random>

#include "dev/test/unit/scratch.h"
#include "llmc/base/text.h"
#include "llmc/data/documents.h"
#include "llmc/data/loader.h"

namespace llmc {
namespace {

using namespace std::string_view_literals;
using Tokens = std::vector<int32_t>;

struct DataTest : ScratchTest {
    Tokenizer bytes{"", {}, kByteVocabulary};

    // Token i of shard k is 100 k + i.
    Corpus counting_shards(const std::vector<int32_t>& lengths) {
        for (size_t k = 0; k < lengths.size(); k++) {
            std::vector<uint16_t> tokens(lengths[k]);
            std::iota(tokens.begin(), tokens.end(), 100 * k);
            sparse(fmt::format("shard_{}.bin", k), {20240520, 1, lengths[k]}, kHeaderBytes)
                .write_at(kHeaderBytes, tokens.data(), int64_t{2} * lengths[k]);
        }
        return {"-i", expand_glob(folder + "/shard_*.bin"), 1000, bytes};
    }

    static Tokens first_tokens(TrainLoader& loader, int64_t T, int64_t first_row, int64_t stride, int count) {
        Tokens firsts;
        Batch batch(1, T);
        for (int i = 0; i < count; i++) {
            loader.read(batch, first_row + i * stride, batch.B);
            firsts.push_back(batch.inputs[0]);
            EXPECT_EQ(batch.targets.back(), batch.inputs[0] + T);
        }
        return firsts;
    }

    std::string text_of(std::string_view saved) const { return read_text(File::open_to_read(write("a.txt", saved))); }
};

TEST_F(DataTest, TrainingOrderIsLlmcs) {
    TrainLoader loader(counting_shards({25, 17, 33}), {1, 4, 2, 42, true});
    EXPECT_EQ(first_tokens(loader, 4, 0, 2, 20),
              (Tokens{216, 224, 208, 200, 100, 108, 16, 0, 8, 224, 200, 208, 216, 16, 8, 0, 108, 100, 200, 216}));
    EXPECT_EQ(first_tokens(loader, 4, 1, 2, 20),
              (Tokens{204, 220, 212, 228, 12, 4, 20, 104, 112, 220, 204, 212, 228, 112, 104, 20, 4, 12, 228, 212}));
}

TEST_F(DataTest, RowsDoNotDependOnHowTheyAreRead) {
    const Corpus corpus = counting_shards({61, 25, 97, 5});
    TrainLoader in_order(corpus, {3, 2, 2, 7, true}), at_random = in_order;
    const Tokens rows = first_tokens(in_order, 2, 0, 1, 300);
    std::mt19937 rng(1);
    for (int trial = 0; trial < 100; trial++) {
        Batch batch(int64_t(1 + rng() % 9), 2);
        const auto first = int64_t(rng() % 290);
        at_random.read(batch, first, batch.B);
        for (int64_t b = 0; b < batch.B; b++) ASSERT_EQ(batch.inputs[2 * b], rows[first + b]);
    }
}

TEST_F(DataTest, ValidationWrapsAroundAndTakesPartialBatches) {
    ValidationLoader loader(counting_shards({19, 4, 1}), 2, 4, 7);
    ASSERT_EQ(loader.distinct_rows(), 6);
    Batch batch(2, 4);
    EXPECT_EQ(loader.read(batch, 0), (std::vector<int64_t>{3, 3}));
    EXPECT_EQ(loader.read(batch, 2), (std::vector<int64_t>{2, 2}));
    EXPECT_EQ(batch.inputs[0], 8);
    batch = Batch(2, 4);
    EXPECT_EQ(loader.read(batch, 4), (std::vector<int64_t>{2, 2}));
    EXPECT_EQ(batch.targets, (Tokens{101, 102, 103, -1, -1, -1, -1, -1}));
    EXPECT_EQ(loader.total_targets(), 5 * 8 + 2 * 3);
}

TEST_F(DataTest, ShardOverTwoGibibytes) {
    constexpr int64_t kTokens = 3000000000;
    const File file = sparse("big.bin", {20240520, 1, int32_t(uint32_t{kTokens})}, kHeaderBytes + 2 * kTokens);
    const uint16_t end[] = {7, 8, 999};
    file.write_at(kHeaderBytes + 2 * (kTokens - 3), end, sizeof end);
    Corpus corpus("-i", {file.path()}, 100, bytes);
    EXPECT_EQ(corpus.tokens(), kTokens);
    Tokens got(3);
    corpus.read(0, kTokens - 4, 3, got.data());
    EXPECT_EQ(got, (Tokens{0, 7, 8}));
    EXPECT_TRUE(fails_with("token id 999 at position 2999999999", [&] { corpus.read(0, kTokens - 3, 3, got.data()); }));
}

TEST_F(DataTest, EachTextIsADocument) {
    write("b.txt", "c\xc3\xa9");
    write("a.txt", "ab");
    Corpus corpus = open_corpus(list_input("-i", folder + "/*.txt"), 257, bytes);
    Tokens all(corpus.tokens());
    corpus.read(0, 0, corpus.tokens(), all.data());
    EXPECT_EQ(all, (Tokens{256, 'a', 'b', 256, 'c', 0xc3, 0xa9}));
}

// Document d is the letter d, so a letter's count says how much of it a side has.
TEST_F(DataTest, EveryTokenOfADrawnSplitIsOnOneSide) {
    std::mt19937 rng(1);
    for (int trial = 0; trial < 100; trial++) {
        TextFiles documents;
        std::string all;
        for (size_t d = 0, count = 1 + rng() % 100; d < count; d++) {
            const auto text = std::make_shared<std::string>(10 + rng() % (2U << rng() % 12), char(d));
            documents.push_back({"", rng(), {"", int64_t(text->size()), 1, text}});
            all += *text;
        }
        TextSplit split;
        split.draw(documents);
        std::string sides = *split.training_part({}, documents).text;
        EXPECT_NEAR(double(sides.size()) / double(all.size()), 0.9, documents.size() > 1 ? 0.05 : 0.09);
        for (const TokenShard& shard : split.validation_part({}, documents)) sides += *shard.text;
        std::sort(sides.begin(), sides.end());
        ASSERT_EQ(sides, all);
    }
}

TEST_F(DataTest, AWatchedFileMayChangeOnlyWhereItWasNotRead) {
    const File file = sparse("a.bin", {}, 1 << 20);
    WatchedFile watched(file);
    EXPECT_EQ(watched.read(file, 500000, 2), "\0\0"sv);
    file.write_at(900000, "ab", 2);
    EXPECT_EQ(watched.read(file, 900000, 2), "ab");
    file.write_at(2000, "ab", 2);  // the start is part of the stamp, which a coarse clock would not move
    file.write_at(500000, "ab", 2);
    EXPECT_TRUE(fails_with("was changed", [&] { watched.read(file, 700000, 2); }));
}

TEST_F(DataTest, Utf8CharactersAreWholeIncompleteOrInvalid) {
    for (const std::string_view whole :
         {"a", "\xc3\xa9", "\xe0\xa0\x80", "\xed\x9f\xbf", "\xf0\x90\x80\x80", "\xf4\x8f\xbf\xbf"}) {
        EXPECT_EQ(utf8_length(whole), int(whole.size()));
        for (size_t cut = 1; cut < whole.size(); cut++) EXPECT_EQ(utf8_length(whole.substr(0, cut)), 0);
    }
    for (const char* invalid : {"\x80", "\xc1", "\xc3(", "\xe0\x9f", "\xed\xa0", "\xf0\x8f", "\xf4\x90", "\xf5"})
        EXPECT_EQ(utf8_length(invalid), -1);
}

TEST_F(DataTest, TextReadsTheSameHoweverItWasSaved) {
    for (const std::string_view saved :
         {"a\n\xc3\xa9\n"sv,
          "\xef\xbb\xbf"
          "a\r\n\xc3\xa9\r\n"sv,
          "a\r\xc3\xa9\r"sv,
          "\xff\xfe"
          "a\0\r\0\n\0\xe9\0\n\0"sv,
          "\xfe\xff\0a\0\n\0\xe9\0\n"sv, "\xff\xfe\0\0a\0\0\0\n\0\0\0\xe9\0\0\0\n\0\0\0"sv}) {
        EXPECT_EQ(text_of(saved), "a\n\xc3\xa9\n");
    }
    EXPECT_TRUE(fails_with("line 2 has the byte 0xe9", [&] { text_of("a\n\xe9\n"); }));
    EXPECT_TRUE(fails_with("UTF-16 without a byte-order mark", [&] { text_of("a\0b\0"sv); }));
    EXPECT_TRUE(fails_with("marked as UTF-16", [&] {
        text_of(
            "\xff\xfe"
            "a\0b"sv);
    }));
}

}  // namespace
}  // namespace llmc
