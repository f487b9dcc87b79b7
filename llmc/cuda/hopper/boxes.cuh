// How Hopper's copy engine lays matrices out in shared memory, and how its products are told of that.
#pragma once
#include "llmc/cuda/kernel.cuh"

namespace llmc {

// The copy engine moves boxes of 64 x 64 values. In shared memory, pack p of a box's row r lies at place p ^ (r % 8),
// so that neither a row nor a column meets a bank twice. What lies outside the matrix is read as zeros.
constexpr int kBox = 64, kBoxPacks = kBox / kPack, kBoxRowBytes = kBox * 2, kBoxBytes = kBox * kBoxRowBytes;

// The swizzle follows the address, so a box must start on a multiple of its period.
constexpr int kSwizzleBytes = 8 * kBoxRowBytes;

// Describes boxes that lie one behind the other: their start, the distance between two, that between eight rows and the
// next eight, and their swizzle. All are in units of 16 bytes.
__device__ __forceinline__ uint64_t describe_boxes(uint32_t address) {
    return (address & 0x3ffff) / 16 | uint64_t{kBoxBytes / 16} << 16 | uint64_t{kSwizzleBytes / 16} << 32 |
           uint64_t{1} << 62;
}

}  // namespace llmc
