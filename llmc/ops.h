// The second part of a back end's contract: the maths. llmc/cuda and llmc/cpu each define every op.
//
// An op takes its results first. It is queued on the compute stream, allocates no device memory and
// does not wait. It computes in FP32 and sums in a fixed order, so reruns agree bit for bit.
// Activations have one row per token: N = B T. Every row length is a multiple of 8.
// "=" overwrites a result; "+=" adds to it. Results do not overlap inputs unless that is stated.
// A bias, or its gradient, may be absent: it then has no data. Shapes are checked by the caller, in llmc/model.
#pragma once
#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "llmc/base/tensor.h"
#include "llmc/device.h"
#include "llmc/random/dropout.h"
#include "llmc/random/weight_noise.h"

namespace llmc {

// The storage type of weights and activations.
#ifdef LLMC_BF16
using floatX = bf16;
#else
using floatX = float;
#endif
constexpr DType kPrecision = kDTypeOf<floatX>;

// The same, for code that is compiled once for both precisions.
DType build_precision();

template <int Rank>
using In = Tensor<const floatX, Rank>;
template <int Rank>
using Out = Tensor<floatX, Rank>;

// A matrix that a product will read. If it has an `amax`, the op that writes it records its largest
// magnitude there, and the product runs in FP8, scaled by that. That op may make the FP8 copy too, so only an op that
// takes an OperandOut may change such a matrix.
template <class T>
struct Operand : Tensor<T, 2> {
    Operand() = default;
    template <class U>
    Operand(const Tensor<U, 2>& values, float* amax = nullptr, int64_t site = 0)
        : Tensor<T, 2>{values.data, values.shape}, amax(amax), site(site) {}
    template <class U>
    Operand(const Operand<U>& other) : Operand(other, other.amax, other.site) {}

    float* amax = nullptr;
    int64_t site = 0;  // tells it from the model's other weights, or other activations; FP8 keeps its state by this
};
using OperandIn = Operand<const floatX>;
using OperandOut = Operand<floatX>;

// A parameter's gradient, summed over micro-batches. It is FP32, or BF16 in a BF16 build with lean
// state; then each contribution is added with stochastic rounding. It may be rounded to nearest
// first, which errs by a share of that contribution, and not of the sum.
template <int Rank>
struct Grad {
    std::byte* data = nullptr;
    DType dtype = DType::FP32;
    std::array<int64_t, Rank> shape{};
    RoundingKey key;
    int64_t first_index = 0;  // the global index of its first element, which keys the noise
    bool begins = false;      // the sum begins here, so "+=" overwrites, and nothing needs zeroing

    // For the `part`-th contribution within one micro-batch, counted from 0.
    Grad part(int64_t part) const {
        return part == 0 ? *this : Grad{data, dtype, shape, key.with(part), first_index, false};
    }
};

struct LinearWeights {
    OperandIn weight;  // (O, I)
    In<1> bias;        // (O)
};

// LoRA's addition to a linear layer: scale * x a^T b^T. A layer that joins several, such as q, k and v, has a pair for
// each part. Their a lie one below the other, and so do their b.
struct Adapter {
    In<2> a, b;                    // (parts * R, I) and (O, R)
    std::array<int64_t, 3> parts;  // the outputs of each; 0 past the last
    float scale;

    // Calls use(the part's first row of a, its first row of b, its outputs).
    template <class Use>
    void for_each_part(Use use) const {
        for (int64_t p = 0, first = 0; first < b.shape[0]; first += parts[p++]) use(p * b.shape[1], first, parts[p]);
    }
};

struct NormWeights {
    In<1> gain, bias;  // (C)
    float epsilon = 1e-5F;
    bool centers = true;  // without it the mean is taken as 0, which makes a LayerNorm an RMSNorm
};
struct NormGradients {
    Grad<1> gain, bias;
};

// What a LayerNorm reads and writes.
struct NormActivations {
    Out<2> x;                // (N, C)
    OperandOut y;            // (N, C)
    Tensor<float, 2> stats;  // (N, 2): the mean and 1 / standard deviation of each row of x
};

// The documents of a packed batch, which has several to a sequence. It converts to false if each sequence is one.
struct Documents {
    const int32_t* positions = nullptr;  // (N): each token's place in its document
    const int32_t* starts = nullptr;     // (count + 1): each document's first row, and then N
    int64_t count = 0, longest = 0;

    explicit operator bool() const { return positions != nullptr; }
};

struct AttentionActivations {
    Out<2> qkv;            // (N, (H + 2K) D): H query heads, K key heads and K value heads
    OperandOut y;          // (N, H D)
    Tensor<float, 3> lse;  // (B, H, T): the log of each softmax's denominator. With documents it is (B, T, H)
    Documents documents{};

    // For generating text, the keys and values are also copied to a cache: those of a prompt (B is 1) to its first
    // rows. With `positions`, T is 1: token b's go to that row of sequence b, and it attends to the rows up to that
    // one. lse is not written then. The positions lie on the device, so that one recording serves every token.
    Out<3> cache{};  // (at least B, window, 2 K D)
    const int32_t* positions = nullptr;
};

struct AttentionShape {
    int64_t B = 0, T = 0, H = 0, D = 0;  // D is the head size
    int64_t K = H;                       // query head h reads key head h / (H / K)

    static AttentionShape of(const AttentionActivations& a) {
        const int64_t H = a.lse.shape[1], D = a.y.shape[1] / H;
        return {a.lse.shape[0], a.lse.shape[2], H, D, (a.qkv.shape[1] / D - H) / 2};
    }
    LLMC_HOST_DEVICE int64_t qkv_width() const { return (H + 2 * K) * D; }
    bool operator==(const AttentionShape& other) const {
        return B == other.B && T == other.T && H == other.H && D == other.D && K == other.K;
    }
};

// What is done to each query and key head before attention: an RMSNorm if there are gains, and then a rotation if there
// is a table. That turns each pair of elements i and i + D / 2 by the angle for i at the token's position.
struct HeadTransform {
    AttentionShape shape;
    const int32_t* positions = nullptr;  // (N); without them, each sequence counts from 0
    Tensor<const float, 2> rotations{};  // (positions, D): the cosine and the sine of each angle
    In<1> q_gain{}, k_gain{};            // (D)
    float epsilon = 0;
};

struct OutputLayer {
    Span<float> losses;  // (N)
    Out<2> dx;           // (N, C)
    Grad<2> dw;
    Out<2> logits;  // (N, at least V)
    In<2> x;
    OperandIn w;
    Span<const int32_t> targets;
    int64_t V;
    float scale;
};

// A run of parameters that the optimizer treats alike.
struct ParameterRange {
    int64_t offset;       // in the weights
    int64_t count;        // a multiple of 8, like every index here
    int64_t first_index;  // global
    bool decay;
    int64_t state_offset = offset;  // in the master and the moments, of which a rank may hold a part only
    int64_t grad_offset = offset;   // in the gradients, likewise
    WeightNoise noise{};
};

// Whole matrices of one shape.
struct MatrixBatch {
    int64_t rows = 0, columns = 0;
    std::vector<ParameterRange> matrices;

    // What each matrix takes of Muon's workspace: two copies of it, and two of its Gram matrix.
    int64_t workspace_elements() const {
        return 2 * std::min(rows, columns) * (std::max(rows, columns) + std::min(rows, columns));
    }
};

struct OptimizerArrays {
    Array weights;      // floatX
    Array master;       // FP32, or absent, as in every FP32 build: the weights are then their own master
    Array m, v, grads;  // one dtype for all
};

struct OptimizerStep {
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
    bool trains = true;             // whether any backward op will run
    int gelu_fusion = 0;            // GELU inside the product: 0 no, 1 forward, 2 both passes, -1 as tuned
    bool exact_gelu = false;        // x Phi(x), in place of the activation in llmc/formulas.h
    int64_t spare_bytes = 0;        // the size of attention_backward's `spare`
    int64_t largest_adapter = 0;    // in elements, of any a or b
    int64_t muon_elements = 0;      // of workspace, for the largest MatrixBatch
    bool keep_fp8_weights = false;  // from one update to the next, instead of quantising them for each product
    std::vector<std::array<int64_t, 2>> fp8_weights{};  // the shape of every weight whose products run in FP8
};

// For an op of some shape, the index of the kernel that runs it. Without an entry, kernel 0 does.
using KernelChoices = std::map<std::string, int>;

class Ops {
public:
    static int64_t workspace_bytes(const OpsConfig& config);

    // Allocates the workspace. Libraries load and plan in the background until an op needs them.
    Ops(Device& device, const OpsConfig& config);
    ~Ops();

    // The libraries in use, for the table of settings. Waits for the planning.
    std::string describe();

    // Whether this back end has kernels to choose from.
    static bool tunes();

    // Times the candidates of each op that `rehearse` calls, and keeps the fastest that gives the plain one's
    // result on this device. What the rehearsal leaves in memory is garbage.
    KernelChoices tune(const std::function<void()>& rehearse);
    void use(const KernelChoices& choices);

    // Runs `work`, which writes `result`. A GPU records its ops once and then launches them all in one call. So every
    // call for one `result` must queue the same ops on the same memory and nothing else, and be safe to run twice.
    void replay(Out<2> result, const std::function<void()>& work);

    // x (N, C) = wte[token] + wpe[position], for tokens (B, T). Without `positions` (N), each sequence counts from 0.
    // wpe may be absent.
    void embed(Out<2> x, Tensor<const int32_t, 2> tokens, In<2> wte, In<2> wpe, const int32_t* positions = nullptr);

    // dwte[token] += dx, and the first T rows of dwpe += the dx at that position. Other rows are not touched, so dwte's
    // sum cannot begin here. These tokens and positions lie on the host, which groups equal ones. A negative token is
    // skipped.
    void embed_backward(const Grad<2>& dwte, const Grad<2>& dwpe, In<2> dx, Tensor<const int32_t, 2> host_tokens,
                        const int32_t* host_positions = nullptr);

    // a.y = (a.x - mean) / sqrt(variance + epsilon) * gain + bias, row by row; also writes a.stats.
    void layernorm(const NormActivations& a, const NormWeights& w);

    // a.x = residual + dropout(branch), rounded to floatX; then layernorm(a, w).
    void add_layernorm(const NormActivations& a, In<2> residual, In<2> branch, const NormWeights& w,
                       const Dropout& dropout = {});

    // dx = the gradient through the norm; dw += its own. Reads a.x and a.stats.
    void layernorm_backward(OperandOut dx, const NormGradients& dw, In<2> dy, const NormActivations& a,
                            const NormWeights& w);

    // The same for a norm that opens a branch of the residual stream: dx += that gradient. Until then dx is
    // the gradient of the branch's output, so this op also does dbranch_bias += the sum of the rows of dropout(dx).
    void branch_layernorm_backward(OperandOut dx, const Grad<1>& dbranch_bias, const NormGradients& dw, In<2> dy,
                                   const NormActivations& a, const NormWeights& w, const Dropout& dropout = {});

    // y = x with the mask's elements zeroed and the others scaled up; y may be x. It is its own backward op.
    // Returns y or, if dropout is off, x.
    OperandIn dropout(OperandOut y, OperandIn x, const Dropout& dropout);

    // Row i of y = row host_rows[i] of x, or zeros where that is negative.
    void gather_rows(Out<2> y, In<2> x, const std::vector<int32_t>& host_rows);

    // y (N, O) = x w^T + bias
    void linear(Out<2> y, OperandIn x, const LinearWeights& w);

    // dx (N, I) = dy w;  dw += dy^T x. The bias's gradient is left to another op. Either result may be absent.
    void linear_backward(Out<2> dx, const Grad<2>& dw, OperandIn dy, OperandIn x, OperandIn w);

    // u (N, parts * R) = scale x a^T, and then each part of y += its part of u times its b^T.
    void adapt(Out<2> y, Out<2> u, In<2> x, const Adapter& adapter);

    // du = scale dy b, part by part; dx += du a; da += du^T x; db += dy^T u, part by part.
    void adapt_backward(Out<2> dx, Out<2> du, const Grad<2>& da, const Grad<2>& db, In<2> dy, In<2> u, In<2> x,
                        const Adapter& adapter);

    // dbias += the sum of dy's rows. It leaves dy's values as they are, and records their amax.
    void add_bias_gradient(const Grad<1>& dbias, OperandOut dy);

    // y = GELU(x), in its tanh form unless the config asks for the exact one.
    void gelu(OperandOut y, In<2> x);

    // d *= GELU'(x), and dbias += the sum of its rows.
    void gelu_backward(OperandOut d, const Grad<1>& dbias, In<2> x);

    // pre = linear(x, w) and y = GELU(pre).
    void linear_gelu(OperandOut y, Out<2> pre, OperandIn x, const LinearWeights& w);

    // Backward through linear(x, w) where x = GELU(pre): dpre = (dy w) GELU'(pre), dpre_bias += the sum of
    // dpre's rows, and dw as above. dpre may be x itself, which is read first.
    void gelu_linear_backward(OperandOut dpre, const Grad<1>& dpre_bias, const Grad<2>& dw, OperandIn dy, OperandIn x,
                              In<2> pre, OperandIn w);

    // y (N, F) = silu(gate) up, where each row of gate_up (N, 2F) is a row of gate and then one of up.
    void swiglu(OperandOut y, In<2> gate_up);

    // gate_up = its own gradient.
    void swiglu_backward(Out<2> gate_up, In<2> dy);

    // y = qkv with its query and key heads transformed. y may be qkv.
    void transform_heads(Out<2> y, In<2> qkv, const HeadTransform& transform);

    // d = the gradient of qkv, from that of y; the gains' += theirs. qkv is read only if there are gains.
    void transform_heads_backward(Out<2> d, const Grad<1>& dq_gain, const Grad<1>& dk_gain, In<2> qkv,
                                  const HeadTransform& transform);

    // a.y = softmax(Q K^T / sqrt(D), over this and earlier positions of the document) V; also writes a.lse.
    void attention(const AttentionActivations& a);

    // dqkv = the gradient of a.qkv. `spare` may be overwritten.
    void attention_backward(Out<2> dqkv, In<2> dy, const AttentionActivations& a, Out<2> spare);

    // losses (N) = -log softmax(the first V logits)[target]. A negative target is ignored: its loss is 0.
    void cross_entropy(Span<float> losses, In<2> logits, Span<const int32_t> targets, int64_t V);

    // The same, and in place, logits = scale * d loss / d logits; that is 0 past V and for an ignored target.
    // With `host_weights` (N), each row's gradient is also multiplied by its weight.
    void cross_entropy_with_gradient(Span<float> losses, Out<2> logits, Span<const int32_t> targets, int64_t V,
                                     float scale, const float* host_weights = nullptr);

    // The output layer both ways: linear(logits, x, w), cross_entropy_with_gradient, and linear_backward from that.
    // What it leaves in `logits` is undefined.
    void output_layer(const OutputLayer& o);

    // total (1) += the sum of the values, or of their squares.
    void add_sum(Span<double> total, Span<const float> values);
    void add_sum_of_squares(Span<double> total, const Array& values);

    // sum += values, which have its dtype.
    void add_gradient(const Grad<1>& sum, const Array& values);

    // One AdamW step on the ranges, which may be none. It also discards any FP8 copies of the weights.
    // BF16 results are rounded stochastically.
    // An element whose new weight would be NaN or beyond kLargestWeight keeps its old one.
    void adamw(const OptimizerArrays& arrays, const std::vector<ParameterRange>& ranges, const OptimizerStep& step);

    // The same by Muon: each matrix moves along its Nesterov momentum, made nearly orthogonal.
    void muon(const OptimizerArrays& arrays, const MatrixBatch& batch, const OptimizerStep& step);

    // master = weights, exactly.
    void widen(const Array& master, const Array& weights);

    struct State;

private:
    std::unique_ptr<State> state_;
};

}  // namespace llmc
