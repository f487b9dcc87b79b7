// Our two attention kernels. The plain one takes every shape and precision, and is what the others are checked against.
#pragma once
#include "llmc/cuda/state.cuh"

namespace llmc {

void plain_attention(const Ops::State& s, const AttentionActivations& a, const AttentionShape& shape);
void plain_attention_backward(const Ops::State& s, Out<2> dqkv, In<2> dy, const AttentionActivations& a,
                              const AttentionShape& shape);

// On tensor cores. This build has it for some head sizes, and uses it unless the tokens are very few.
bool has_flash_attention(int64_t D);
bool uses_flash_attention(const AttentionShape& shape);
void flash_attention(const Ops::State& s, const AttentionActivations& a, const AttentionShape& shape);
void flash_attention_backward(const Ops::State& s, Out<2> dqkv, In<2> dy, const AttentionActivations& a,
                              const AttentionShape& shape);

// What either backward pass needs of the scratch: two floats for each query, and an integer for each token.
inline int64_t own_attention_scratch_bytes(const AttentionShape& s) {
    return s.B * s.T * (s.H * int64_t{sizeof(float2)} + int64_t{sizeof(int32_t)});
}

}  // namespace llmc
