#include "llmc/infer/evaluation.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "llmc/base/bin_header.h"

namespace llmc {
namespace {

constexpr int kEndings = 4, kRecordStart = 65535;
constexpr int64_t kMostBytes = 256 * kMiB;

class RecordReader {
public:
    RecordReader(const File& file, size_t word_bytes)
        : path_(file.path()), bytes_(file.read_prefix(file.size())), word_bytes_(word_bytes) {}

    int next(const char* what, int64_t least, int64_t most) {
        if (at_ + word_bytes_ > bytes_.size()) fail("'{}' is truncated; run `gpt2tool prepare hellaswag` again", path_);
        int64_t value = 0;
        memcpy(&value, &bytes_[at_], word_bytes_);
        at_ += word_bytes_;
        if (value >= least && value <= most) return int(value);
        fail("'{}' has {} for {} at byte {}, which must be from {} to {}; it is damaged, or for another tokenizer",
             path_, value, what, at_ - word_bytes_, least, most);
    }

    std::vector<int32_t> tokens(int64_t V) {
        std::vector<int32_t> ids(next("a length", 1, UINT16_MAX));
        for (int32_t& id : ids) id = next("a token id", 0, V - 1);
        return ids;
    }

private:
    std::string path_, bytes_;
    size_t word_bytes_, at_ = kHeaderBytes;
};

}  // namespace

Score score(const BatchLosses& losses_of, ValidationLoader& loader, const Tokenizer& tokenizer, int64_t B,
            ProcessGroup& group) {
    const int64_t T = loader.T();
    double loss = 0, targets = 0, text_loss = 0, bytes = 0;
    group.share_errors<DataError>([&] {
        for (int64_t row = group.rank() * B; row < loader.distinct_rows(); row += group.size() * B) {
            Batch batch(B, T);
            const std::vector<int64_t> repeats = loader.read(batch, row);
            const std::vector<float> losses = losses_of(batch);
            for (int64_t b = 0; b < B; b++)
                loss += double(repeats[b]) * std::accumulate(&losses[b * T], &losses[b * T] + T, 0.0);
            for (int64_t n = 0; n < B * T; n++) {
                if (batch.targets[n] == Batch::kNoTarget) continue;
                const double times = double(repeats[n / T]), size = tokenizer.bytes_in(batch.targets[n]);
                targets += times;
                text_loss += size == 0 ? 0 : times * losses[n];
                bytes += times * size;
            }
        }
    });
    const std::vector<double> sums = group.sum({loss, targets, text_loss, bytes});
    if (sums[1] == 0)
        throw DataError(
            fmt::format("'{}' has no target to validate on; prepare it again", loader.corpus().shards()[0].path));
    return {sums[0] / sums[1], int64_t(sums[1]), sums[2] / sums[1], sums[3] / sums[1]};
}

HellaSwag::HellaSwag(const std::string& path, int64_t V, int64_t T) : T_(T) {
    const File file = File::open_to_read(path);
    const BinHeader header = read_header(file, Magic::HellaSwag, "run `gpt2tool prepare hellaswag`");
    const bool is_wide = header[1] == 2;
    if ((header[1] != 1 && !is_wide) || header[2] < 1 || file.size() > kMostBytes) {
        fail("'{}' is unusable (version {}, {} examples, {} bytes); run `gpt2tool prepare hellaswag` again", path,
             header[1], header[2], file.size());
    }
    // A smaller tokenizer's ids would all pass for this model's. Models pad their vocabulary by a few hundred rows.
    if (const int64_t most_tokens = is_wide ? header[4] : 1 << 16; V - most_tokens >= 1024) {
        fail(
            "'{}' is for a vocabulary of at most {}, and the model's is {}; run `gpt2tool prepare hellaswag` with the "
            "model's --tokenizer",
            path, most_tokens, V);
    }
    RecordReader reader(file, is_wide ? 4 : 2);
    int64_t longest = 0;
    for (int example = 0; example < header[2]; example++) {
        reader.next("a record's start", kRecordStart, kRecordStart);
        reader.next("a record's size", 0, INT32_MAX);
        reader.next("a record's index", example % 65536, example % 65536);
        labels_.push_back(reader.next("a label", 0, kEndings - 1));
        reader.next("the number of endings", kEndings, kEndings);
        const std::vector<int32_t> context = reader.tokens(V);
        for (int i = 0; i < kEndings; i++) {
            const std::vector<int32_t> ending = reader.tokens(V);
            Row row{context, int64_t(ending.size())};
            row.tokens.insert(row.tokens.end(), ending.begin(), ending.end());
            longest = std::max(longest, int64_t(row.tokens.size()) - 1);  // the last token is only a target
            rows_.push_back(std::move(row));
        }
    }
    if (longest <= T) return;
    fail_usage("HellaSwag's longest row in '{0}' has {1} tokens, and -t is {2}; use -t {1} or more, or -h 0", path,
               longest, T);
}

// Rows of like length share a batch that is only as long as they are. Padding each to T would be ten times the work.
int64_t HellaSwag::count_correct(const BatchLosses& losses_of, int64_t batch_tokens, World world) const {
    const auto inputs = [&](size_t row) { return int64_t(rows_[row].tokens.size()) - 1; };
    std::vector<size_t> order;
    for (size_t row = 0; row < rows_.size(); row++) {
        if (int64_t(row) / kEndings % world.size == world.rank) order.push_back(row);
    }
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return inputs(a) > inputs(b); });

    std::vector<double> scores(rows_.size());
    for (size_t done = 0; done < order.size();) {
        const int64_t T = std::min(round_up(inputs(order[done]), kLengthStep), T_);
        Batch batch(std::min(batch_tokens / T, int64_t(order.size() - done)), T);
        for (int64_t b = 0; b < batch.B; b++) {
            const Row& row = rows_[order[done + b]];
            std::copy(row.tokens.begin(), row.tokens.end() - 1, &batch.inputs[b * T]);
            std::copy(row.tokens.end() - row.ending, row.tokens.end(),
                      &batch.targets[b * T + inputs(order[done + b]) - row.ending]);
        }
        const std::vector<float> losses = losses_of(batch);
        for (int64_t b = 0; b < batch.B; b++, done++) {
            scores[order[done]] =
                std::accumulate(&losses[b * T], &losses[b * T] + T, 0.0) / double(rows_[order[done]].ending);
        }
    }

    int64_t correct = 0;
    for (size_t example = world.rank; example < labels_.size(); example += world.size) {
        const double *endings = &scores[kEndings * example], *best = std::min_element(endings, endings + kEndings);
        correct += int64_t(best - endings == labels_[example] && std::isfinite(*best));
    }
    return correct;
}

}  // namespace llmc
