#include "llmc/train/mfu.h"

#include <algorithm>

namespace llmc {
namespace {

struct Card {
    const char* words;  // whole words of the device's name; the first match wins
    double bf16_teraflops;
};

constexpr double kUnknown = 0;
constexpr Card kCards[] = {
    {"Laptop", kUnknown}, {"MIG", kUnknown},  {"4090 D", kUnknown}, {"5090 D", kUnknown}, {"GB200", 2500},
    {"B200", 2250},       {"GH200", 988.8},   {"H200 NVL", 835},    {"H200", 988.8},      {"H100 PCIe", 756},
    {"H100 NVL", 835},    {"H100", 988.8},    {"A100", 312},        {"A40", 149.7},       {"A10", 125},
    {"L40S", 362},        {"L40", 181},       {"L4", 121},          {"RTX 5090", 209.5},  {"RTX 4090", 165.2},
    {"RTX 3090 Ti", 80},  {"RTX 3090", 71.2}, {"RTX A6000", 154.8},
};

}  // namespace

std::optional<double> peak_flops(const std::string& device_name, DType precision) {
    std::string name = " " + device_name + " ";
    std::replace(name.begin(), name.end(), '-', ' ');
    for (const Card& card : kCards) {
        if (name.find(std::string(" ") + card.words + " ") == std::string::npos) continue;
        if (card.bf16_teraflops == kUnknown) break;
        return card.bf16_teraflops * 1e12 / (precision == DType::BF16 ? 1 : 2);
    }
    return std::nullopt;
}

std::optional<double> seconds_at_peak(const std::string& device_name, DType precision, const ParameterLayout& layout,
                                      bool frozen, int64_t T, int64_t tokens) {
    const std::optional<double> peak = peak_flops(device_name, precision);
    if (!peak) return std::nullopt;
    // As in llm.c, every parameter counts. But an embedding that is not also the head is only looked up.
    const ModelShape& shape = layout.shape();
    const auto& tensors = layout.tensors();
    const auto vocabularies =
        std::count_if(tensors.begin(), tensors.end(), [](const auto& t) { return t.spec.used_rows > 0; });
    const int64_t multiplied =
        layout.parameter_count() - (vocabularies > 1 ? shape.padded_vocabulary * shape.channels : 0);
    // Frozen weights have no gradient, which saves one product of three.
    return double((frozen ? 4 : 6) * multiplied + 6 * shape.layers * shape.heads * shape.head_size() * T) *
           double(tokens) / *peak;
}

}  // namespace llmc
