// Model FLOPs utilisation: the share of a GPU's peak arithmetic that training turns to use.
#pragma once
#include <optional>
#include <string>

#include "llmc/params/layout.h"

namespace llmc {

// Dense tensor-core FLOP/s with FP32 accumulation; nothing for a device that is not in the table.
std::optional<double> peak_flops(const std::string& device_name, DType precision);

// How long a forward and backward pass over `tokens` would take at that peak, by llm.c's count of FLOPs.
std::optional<double> seconds_at_peak(const std::string& device_name, DType precision, const ParameterLayout& layout,
                                      bool frozen, int64_t T, int64_t tokens);

}  // namespace llmc
