#include "llmc/infer/sampler.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "llmc/base/error.h"
#include "llmc/base/text.h"

namespace llmc {
namespace {

// Zeroes the weights of the tokens that top_k and top_p leave out.
void keep_likeliest(std::vector<double>& weights, const SamplingRule& rule) {
    std::vector<int32_t> order(weights.size());
    std::iota(order.begin(), order.end(), 0);
    const auto likelier = [&](int32_t a, int32_t b) {
        return weights[a] != weights[b] ? weights[a] > weights[b] : a < b;
    };
    auto end = rule.top_k > 0 && rule.top_k < int64_t(order.size()) ? order.begin() + rule.top_k : order.end();
    std::nth_element(order.begin(), end, order.end(), likelier);
    if (rule.top_p < 1) {
        std::sort(order.begin(), end, likelier);
        double wanted = 0, reached = 0;
        for (auto id = order.begin(); id != end; ++id) wanted += rule.top_p * weights[*id];
        auto last = order.begin();
        while (last + 1 != end && (reached += weights[*last]) < wanted) ++last;
        end = last + 1;
    }
    for (; end != order.end(); ++end) weights[*end] = 0;
}

bool is_control(std::string_view character) {
    const auto lead = static_cast<unsigned char>(character[0]);
    if (lead == 0xc2) return static_cast<unsigned char>(character[1]) < 0xa0;
    return (lead < 0x20 && lead != '\n' && lead != '\t') || lead == 0x7f;
}

}  // namespace

int32_t draw_token(const std::vector<float>& logits, float coin, const SamplingRule& rule) {
    const auto likeliest = int32_t(std::max_element(logits.begin(), logits.end()) - logits.begin());
    if (rule.temperature == 0) return likeliest;
    std::vector<double> weights(logits.size());
    for (size_t i = 0; i < logits.size(); i++) {
        const float weight = expf((logits[i] - logits[likeliest]) / rule.temperature);
        weights[i] = weight >= 0 ? weight : 0;  // not NaN
    }
    if (rule.top_k > 0 || rule.top_p < 1) keep_likeliest(weights, rule);
    std::partial_sum(weights.begin(), weights.end(), weights.begin());
    const auto drawn = std::upper_bound(weights.begin(), weights.end(), coin * weights.back());
    return drawn != weights.end() ? int32_t(drawn - weights.begin()) : likeliest;
}

Sequence::Sequence(const std::vector<int32_t>& prompt, int64_t window, const SamplingRule& rule, uint64_t seed)
    : window_(window),
      context_(prompt.end() - std::min(int64_t(prompt.size()), window), prompt.end()),
      seen_(prompt.begin(), prompt.end()),
      rule_(rule),
      coins_(seed) {}

int32_t Sequence::draw(std::vector<float> logits) {
    const float penalty = rule_.repetition_penalty;
    for (const int32_t id : seen_) logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
    const int32_t token = draw_token(logits, coins_.next(), rule_);
    seen_.insert(token);
    context_.push_back(token);
    // Positions are absolute, so dropping a token voids the cache. Dropping half at once keeps that rare.
    cached_ = int64_t(context_.size()) <= window_;
    if (!cached_) context_.erase(context_.begin(), context_.end() - (window_ + 1) / 2);
    return token;
}

int32_t Sampler::next() {
    const std::vector<int32_t>& context = sequence_.context();
    return sequence_.draw(sequence_.is_cached() ? next_logits_({context.back()}, int64_t(context.size()) - 1)
                                                : next_logits_(context, 0));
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

void print_sample(const NextLogits& next_logits, const Tokenizer& tokenizer, int64_t length, int64_t window) try {
    Sampler sampler(next_logits, {tokenizer.document_start()}, window, {}, kSampleSeed);
    PrintableText text;
    // The frame closes even if the run is stopped in the middle.
    struct Frame {
        Frame() { printf("generating:\n---\n"); }
        ~Frame() { printf("\n---\n"); }
    } const frame;
    for (int64_t drawn = 1; drawn < length; drawn++) {
        fputs(text.add(tokenizer.decode(sampler.next())).c_str(), stdout);
        fflush(stdout);
    }
} catch (const Error& error) {
    // A sample runs kernels that training does not. If the device itself has failed, the next step says so.
    notice("the sample was cut short, and training goes on: {}", error.what());
}

}  // namespace llmc
