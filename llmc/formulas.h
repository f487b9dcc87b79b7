// The element-wise formulas that both back ends' kernels evaluate.
#pragma once
#include <cmath>

#include "llmc/ops.h"

namespace llmc {

// GELU(x) = x (1 + tanh u) / 2 = x sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3). This is 2u.
constexpr float kGeluLinear = 1.59576912F, kGeluCubic = 0.044715F * kGeluLinear;
LLMC_HOST_DEVICE float gelu_logit(float x) { return x * (kGeluLinear + kGeluCubic * x * x); }

// GELU'(x), given gate = sigmoid(gelu_logit(x)).
LLMC_HOST_DEVICE float gelu_slope(float x, float gate) {
    return gate + x * gate * (1 - gate) * (kGeluLinear + 3 * kGeluCubic * x * x);
}

// Updates the moments and returns the new weight.
LLMC_HOST_DEVICE float adamw_element(float weight, float& m, float& v, float grad, float decay, const AdamWStep& s) {
    const float g = grad * s.grad_scale;
    m = s.beta1 * m + (1 - s.beta1) * g;
    v = s.beta2 * v + (1 - s.beta2) * g * g;
    const float direction = m * s.m_correction / (sqrtf(v * s.v_correction) + s.epsilon);
    const float updated = weight - s.learning_rate * (direction + decay * weight);
    return fabsf(updated) <= kLargestWeight ? updated : weight;
}

}  // namespace llmc
