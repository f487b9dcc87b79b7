// The second half of a back end's contract: the maths. llmc/cuda and llmc/cpu each define every op.
//
// An op takes its results first. It is queued on the compute stream, allocates no device memory and
// does not wait. It computes in FP32 and sums in a fixed order, so reruns agree bit for bit.
// Activations have one row per token: N = B T. Every row length is a multiple of 8.
// "=" overwrites a result; "+=" adds to it. Results do not overlap inputs unless that is stated.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "llmc/base/tensor.h"
#include "llmc/device.h"
#include "llmc/random/rounding.h"

namespace llmc {

// The storage type of weights and activations.
#ifdef LLMC_BF16
using floatX = bf16;
#else
using floatX = float;
#endif
constexpr DType kPrecision = kDTypeOf<floatX>;

template <int Rank>
using In = Tensor<const floatX, Rank>;
template <int Rank>
using Out = Tensor<floatX, Rank>;

// A parameter's gradient, summed over micro-batches. It is FP32, or BF16 in a BF16 build with lean
// state; then each contribution is computed in FP32 and added with stochastic rounding.
template <int Rank>
struct Grad {
    std::byte* data = nullptr;
    DType dtype = DType::FP32;
    std::array<int64_t, Rank> shape{};
    RoundingKey key;
    int64_t first_index = 0;  // the global index of its first element, which keys the noise
};

// The parameters of a layer, or their gradients: View is In or Grad.
template <template <int> class View>
struct Linear {
    View<2> weight;  // (O, I)
    View<1> bias;    // (O), or without data for a layer that has none
};
template <template <int> class View>
struct Norm {
    View<1> gain, bias;  // (C)
};

// What a LayerNorm reads and writes.
struct NormActivations {
    Out<2> x;                // (N, C)
    Out<2> y;                // (N, C)
    Tensor<float, 2> stats;  // (N, 2): the mean and 1 / standard deviation of each row of x
};
constexpr float kNormEpsilon = 1e-5F;

struct AttentionActivations {
    Out<2> qkv;            // (N, 3C): Q, K and V, each as H consecutive heads
    Out<2> y;              // (N, C)
    Tensor<float, 3> lse;  // (B, H, T): the log of each softmax's denominator

    // For generation: this many rows of earlier tokens lie just before qkv. If there are any, N is 1 and lse is not
    // written.
    int64_t past = 0;
};

struct AttentionShape {
    int64_t B = 0, T = 0, H = 0, D = 0;  // D is the head size

    static AttentionShape of(const AttentionActivations& a) {
        return {a.lse.shape[0], a.lse.shape[2], a.lse.shape[1], a.y.shape[1] / a.lse.shape[1]};
    }
    bool operator==(const AttentionShape& other) const {
        return B == other.B && T == other.T && H == other.H && D == other.D;
    }
};

// A run of parameters that the optimizer treats alike.
struct ParameterRange {
    int64_t offset;       // in the device's arrays
    int64_t count;        // a multiple of 8, like both indices
    int64_t first_index;  // global
    bool decay;
};

struct AdamWArrays {
    Array weights;  // floatX
    Array master;   // FP32, or absent: the weights are then their own master
    Array m, v;     // one dtype for both
    Array grads;
};

struct AdamWStep {
    float learning_rate, weight_decay;
    float grad_scale;  // from clipping
    float beta1, beta2, epsilon;
    float m_correction, v_correction;  // 1 / (1 - beta^t)
    RoundingKey key;
};

// Below BF16's largest value, so that no rounding of a weight can reach infinity.
constexpr float kLargestWeight = 3e38F;

// What a back end needs to know ahead, to size its workspace and to plan its kernels.
struct OpsConfig {
    AttentionShape attention;    // of training; forward ops also accept any with no more tokens
    int64_t largest_matrix = 0;  // in elements
    DType grad_dtype = DType::FP32;
    bool allow_tf32 = false;
    bool allow_cudnn = true;
    bool trains = true;   // whether any backward op will run
    int gelu_fusion = 0;  // GELU inside the product: 0 no, 1 forward, 2 both passes
};

class Ops {
public:
    static int64_t workspace_bytes(const OpsConfig& config);

    // Allocates the workspace. Libraries load and plan in the background until an op needs them.
    Ops(Device& device, const OpsConfig& config);
    ~Ops();

    // The libraries in use, for the table of settings. Waits for the planning.
    std::string describe();

    // x (N, C) = wte[token] + wpe[position], for tokens (B, T).
    void embed(Out<2> x, Tensor<const int32_t, 2> tokens, In<2> wte, In<2> wpe);

    // dwte[token] += dx and dwpe[position] += dx. These tokens lie on the host, which groups equal ones.
    void embed_backward(const Grad<2>& dwte, const Grad<2>& dwpe, In<2> dx, Tensor<const int32_t, 2> host_tokens);

    // a.y = (a.x - mean) / sqrt(variance + epsilon) * gain + bias, row by row; also writes a.stats.
    void layernorm(const NormActivations& a, const Norm<In>& w);

    // a.x = residual + branch, rounded to floatX; then layernorm(a, w).
    void add_layernorm(const NormActivations& a, In<2> residual, In<2> branch, const Norm<In>& w);

    // dx += the gradient through the norm, as the residual stream needs; dw += its own. Reads a.x and a.stats.
    void layernorm_backward(Out<2> dx, const Norm<Grad>& dw, In<2> dy, const NormActivations& a, const Norm<In>& w);

    // y (N, O) = x w^T + bias
    void linear(Out<2> y, In<2> x, const Linear<In>& w);

    // dx (N, I) = dy w;  dw += dy^T x;  dbias += the sum of dy's rows.
    void linear_backward(Out<2> dx, const Linear<Grad>& dw, In<2> dy, In<2> x, const Linear<In>& w);

    // y = GELU(x), in its tanh form.
    void gelu(Out<2> y, In<2> x);

    // pre = linear(x, w) and y = GELU(pre).
    void linear_gelu(Out<2> y, Out<2> pre, In<2> x, const Linear<In>& w);

    // Backward through linear(x, w) where x = GELU(pre): dpre = (dy w) GELU'(pre), and dw as above.
    // dpre may be x itself, which is read first.
    void gelu_linear_backward(Out<2> dpre, const Linear<Grad>& dw, In<2> dy, In<2> x, In<2> pre, const Linear<In>& w);

    // a.y = softmax(Q K^T / sqrt(D), over this and earlier positions) V; also writes a.lse.
    void attention(const AttentionActivations& a);

    // dqkv (N, 3C) = the gradient of a.qkv.
    void attention_backward(Out<2> dqkv, In<2> dy, const AttentionActivations& a);

    // losses (N) = -log softmax(the first V logits)[target]. A negative target is ignored: its loss is 0.
    void cross_entropy(Span<float> losses, In<2> logits, Span<const int32_t> targets, int64_t V);

    // The same, and in place, logits = scale * d loss / d logits; that is 0 past V and for an ignored target.
    void cross_entropy_with_gradient(Span<float> losses, Out<2> logits, Span<const int32_t> targets, int64_t V,
                                     float scale);

    // total (1) += the sum of the values, or of their squares.
    void add_sum(Span<double> total, Span<const float> values);
    void add_sum_of_squares(Span<double> total, const Array& values);

    // One AdamW step on the ranges. BF16 results are rounded stochastically.
    // An element whose new weight would be NaN or beyond kLargestWeight keeps its old one.
    void adamw(const AdamWArrays& arrays, const std::vector<ParameterRange>& ranges, const AdamWStep& step);

    // master = weights, exactly.
    void widen(const Array& master, const Array& weights);

    struct State;

private:
    std::unique_ptr<State> state_;
};

}  // namespace llmc
