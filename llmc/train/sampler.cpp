#include "llmc/train/sampler.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "llmc/data/text.h"

namespace llmc {
namespace {

constexpr uint64_t kSampleSeed = 1337;

bool is_control(std::string_view character) {
    const auto lead = static_cast<unsigned char>(character[0]);
    if (lead == 0xc2) return static_cast<unsigned char>(character[1]) < 0xa0;
    return (lead < 0x20 && lead != '\n' && lead != '\t') || lead == 0x7f;
}

}  // namespace

float Coins::next() {
    state_ ^= state_ >> 12;
    state_ ^= state_ << 25;
    state_ ^= state_ >> 27;
    return float((state_ * 0x2545f4914f6cdd1d) >> 40) * 0x1p-24F;
}

int32_t draw_token(const std::vector<float>& logits, float coin) {
    const auto largest = std::max_element(logits.begin(), logits.end());
    std::vector<double> running(logits.size());
    double sum = 0;
    for (size_t i = 0; i < logits.size(); i++) running[i] = sum += expf(logits[i] - *largest);
    const auto drawn = std::find_if(running.begin(), running.end(), [&](double upto) { return upto > coin * sum; });
    return int32_t(drawn != running.end() ? drawn - running.begin() : largest - logits.begin());
}

std::string PrintableText::add(std::string_view bytes) {
    pending_ += bytes;
    std::string text;
    while (!pending_.empty()) {
        const int length = utf8_length(pending_);
        if (length == 0) break;
        const std::string character = length < 0 ? "\xef\xbf\xbd" : pending_.substr(0, length);
        if (!is_control(character)) text += character;
        pending_.erase(0, std::max(length, 1));
    }
    return text;
}

void print_sample(const NextLogits& next_logits, const Tokenizer& tokenizer, int64_t length, int64_t window) {
    Coins coins(kSampleSeed);
    PrintableText text;
    std::vector<int32_t> context{tokenizer.end_of_text()};
    // The frame closes even if the run is stopped in the middle.
    struct Frame {
        Frame() { printf("generating:\n---\n"); }
        ~Frame() { printf("\n---\n"); }
    } const frame;
    for (int64_t drawn = 1; drawn < length; drawn++) {
        context.push_back(draw_token(next_logits(context), coins.next()));
        fputs(text.add(tokenizer.decode(context.back())).c_str(), stdout);
        fflush(stdout);
        if (int64_t(context.size()) > window) context.erase(context.begin());
    }
}

}  // namespace llmc
