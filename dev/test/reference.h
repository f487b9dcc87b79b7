// GPT-2's maths in double precision, written from the definitions and sharing no code with the back ends.
#pragma once
#include <cstdint>
#include <vector>

namespace reference {

// Row-major; a function is told the row length.
using Values = std::vector<double>;

Values add(Values a, const Values& b);
Values transpose(const Values& a, int64_t columns);
Values column_sums(const Values& a, int64_t columns);

// x (N, I) w (O, I)^T + bias; the bias may be empty.
Values linear(const Values& x, const Values& w, const Values& bias, int64_t I);

Values gelu(Values x);
Values gelu_backward(Values dy, const Values& x);

struct Normalized {
    Values y, stats;
};
// An RMSNorm is one that does not center.
Normalized layernorm(const Values& x, const Values& gain, const Values& bias, double epsilon = 1e-5,
                     bool centers = true);

struct NormBackward {
    Values dx, dgain;
};
NormBackward layernorm_backward(const Values& dy, const Values& x, const Values& gain, double epsilon = 1e-5,
                                bool centers = true);

struct Attended {
    Values y, lse, dqkv;
};
// Without dy there is no dqkv. With each token's position in its document, lse is (B, T, H).
Attended attention(const Values& qkv, const Values& dy, int64_t T, int64_t H, int64_t D,
                   const std::vector<int32_t>& positions = {}, int64_t key_heads = 0);

// Each row of gate_up has F gates, and then F values that they scale.
Values swiglu(const Values& gate_up, int64_t F);

// Turns elements i and i + D / 2 of a head by angles[i].
Values rotate(Values head, const Values& angles);

// Five Newton-Schulz steps on x over its norm.
Values orthogonalize(Values x, int64_t columns);

// The nearest value of an FP8 format, after scaling by the largest power of 4 (E4M3) or 16 (E5M2) that overflows
// nothing.
Values through_fp8(Values x, int fraction_bits);

struct Losses {
    Values losses, dlogits;
};
Losses cross_entropy(const Values& logits, const std::vector<int32_t>& targets, int64_t V, double scale);

}  // namespace reference
