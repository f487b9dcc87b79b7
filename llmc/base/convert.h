// Element-wise passes over host arrays of either storage type.
#pragma once
#include "llmc/base/tensor.h"

namespace llmc {

// Copies `from.count` elements. Narrowing rounds to nearest even.
void convert(const Array& to, const Array& from);

// From IEEE half precision, exactly.
void widen_halves(float* to, const uint16_t* from, int64_t count);

// The index of the first NaN or infinity, or -1.
int64_t find_non_finite(const Array& values);

}  // namespace llmc
