// The one BF16 intrinsic that the kernels use.
#pragma once
#include "llmc/base/numeric.h"

struct __nv_bfloat162_raw {
    unsigned short x, y;
};

inline __nv_bfloat162_raw __floats2bfloat162_rn(float x, float y) {
    return {llmc::round_to<llmc::bf16>(x).bits, llmc::round_to<llmc::bf16>(y).bits};
}
