// The element-wise formulas that both back ends' kernels evaluate.
#pragma once
#include <cmath>

#include "llmc/ops.h"

namespace llmc {

// The MLP's activation and its derivative. Every kernel of both back ends calls these two, and passes in its own
// fast `sigmoid`. To change the activation, change both (docs/changing-the-model.md).
//
// GELU(x) = x (1 + tanh u) / 2 = x sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
constexpr float kGeluLinear = 1.59576912F, kGeluCubic = 0.044715F * kGeluLinear;

template <class Sigmoid>
LLMC_HOST_DEVICE float activation(float x, [[maybe_unused]] Sigmoid sigmoid) {
    return x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
}

template <class Sigmoid>
LLMC_HOST_DEVICE float activation_slope(float x, [[maybe_unused]] Sigmoid sigmoid) {
    const float gate = sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
    return gate + x * gate * (1 - gate) * (kGeluLinear + 3 * kGeluCubic * x * x);
}

// A model imported from nanoGPT has the exact GELU in place of those two: x Phi(x), with the normal distribution Phi.
// erf does not vectorise, so Phi(x) is sigmoid(x p(x^2)), with a polynomial p that was fitted for the least greatest
// error. That is 1e-7 in the value and 4e-7 in the slope. Beyond |x| = 6, Phi is 0 or 1 to FP32's precision.
struct NormalLogit {
    float value, slope;
};
LLMC_HOST_DEVICE NormalLogit normal_logit(float x) {
    constexpr float c0 = 1.59576893F, c1 = 7.26678222e-2F, c2 = -6.59094949e-5F, c3 = -1.10555891e-4F,
                    c4 = 7.94622792e-6F, c5 = -2.67293814e-7F, c6 = 3.61872821e-9F;
    const float s = x * x < 36 ? x * x : 36;
    return {x * (c0 + s * (c1 + s * (c2 + s * (c3 + s * (c4 + s * (c5 + s * c6)))))),
            c0 + s * (3 * c1 + s * (5 * c2 + s * (7 * c3 + s * (9 * c4 + s * (11 * c5 + s * (13 * c6))))))};
}

// What the kernels call. Each is compiled for both choices, so none branches on an element.
template <bool ExactGelu, class Sigmoid>
LLMC_HOST_DEVICE float mlp_activation(float x, Sigmoid sigmoid) {
    return ExactGelu ? x * sigmoid(normal_logit(x).value) : activation(x, sigmoid);
}

template <bool ExactGelu, class Sigmoid>
LLMC_HOST_DEVICE float mlp_activation_slope(float x, Sigmoid sigmoid) {
    if (!ExactGelu) return activation_slope(x, sigmoid);
    const NormalLogit logit = normal_logit(x);
    const float gate = sigmoid(logit.value);
    return gate + x * gate * (1 - gate) * logit.slope;
}

// SwiGLU's gate is silu(x) = x sigmoid(x). Its backward pass turns the two inputs into their gradients.
template <class Sigmoid>
LLMC_HOST_DEVICE float swiglu(float gate, float up, Sigmoid sigmoid) {
    return gate * sigmoid(gate) * up;
}

template <class Sigmoid>
LLMC_HOST_DEVICE void swiglu_backward(float& gate, float& up, float dy, Sigmoid sigmoid) {
    const float open = sigmoid(gate), silu = gate * open;
    gate = dy * up * (open + silu * (1 - open));
    up = dy * silu;
}

LLMC_HOST_DEVICE float descend(float weight, float direction, float decay, const OptimizerStep& s) {
    const float updated = weight - s.learning_rate * (direction + decay * weight);
    return fabsf(updated) <= kLargestWeight ? updated : weight;
}

// Updates the moments and returns the new weight.
LLMC_HOST_DEVICE float adamw_element(float weight, float& m, float& v, float grad, float decay,
                                     const OptimizerStep& s) {
    const float g = grad * s.grad_scale;
    m = s.beta1 * m + (1 - s.beta1) * g;
    v = s.beta2 * v + (1 - s.beta2) * g * g;
    return descend(weight, m * s.m_correction / (sqrtf(v * s.v_correction) + s.epsilon), decay, s);
}

// Muon takes X = the momentum over its norm, and repeats X = a X + (b G + c G G) X with G = X X^T.
// That leaves the singular vectors alone, and drives every singular value to about 1.
constexpr float kMuonMomentum = 0.95F, kMuonEpsilon = 1e-7F;
constexpr float kNewtonSchulzA = 3.4445F, kNewtonSchulzB = -4.7750F, kNewtonSchulzC = 2.0315F;
constexpr int kNewtonSchulzSteps = 5;

// Updates the moments and returns Nesterov's look-ahead. Muon never reads v; it is kept so that AdamW can take over.
LLMC_HOST_DEVICE float muon_element(float& m, float& v, float grad, const OptimizerStep& s) {
    const float g = grad * s.grad_scale;
    m = kMuonMomentum * m + (1 - kMuonMomentum) * g;
    v = s.beta2 * v + (1 - s.beta2) * g * g;
    return kMuonMomentum * m + (1 - kMuonMomentum) * g;
}

// Gives an orthogonal matrix the root mean square of a typical AdamW update, 0.2, so that -l and -c carry over.
inline float muon_scale(const MatrixBatch& batch) { return 0.2F * sqrtf(float(std::max(batch.rows, batch.columns))); }

}  // namespace llmc
