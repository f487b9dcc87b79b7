// The output layer, with or without a pass over the logits between its products.
//
// A row's gradient is scale (e / s - onehot), where e = exp(logits - shift) for any shift, and s is the sum of e. With
// the target's logit as the shift, the forward product's epilogue can write e itself. The backward products then read
// e - s onehot, which differs from it in one element, and the row's factor scale / s goes to x and dx, which are
// narrow.
#include "llmc/cuda/fused_products.h"
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

// Within these bounds, e and x / s are far from both ends of BF16's range. Only a loss above 41 leaves them.
constexpr float kMostSum = 0x1p60F, kLeastTarget = 0x1p-10F;

struct Softmaxes {
    floatX* e;
    const floatX *x, *w;
    const int32_t* targets;
    int64_t N, C, width, V;

    // The whole warp must call it.
    __device__ __forceinline__ float logit(int64_t n, int64_t token) const {
        float sum = 0;
        const auto add = [&](int64_t /*at*/, const Pack& a, const Pack& b) {
            for (int i = 0; i < kPack; i++) sum += a[i] * b[i];
        };
        for_each_pack<2>(int64_t{thread_in_block()} % kWarp * kPack, C, int64_t{kWarp} * kPack, add, x + n * C,
                         w + token * C);
        return to_float(round_to<floatX>(warp_reduce<Sum>(sum)));
    }
};

// A warp a row. A row without a target gets an e of zeros.
__global__ void target_logits_kernel(float* shifts, Softmaxes rows) {
    const int64_t n = thread_in_grid() / kWarp;
    if (n >= rows.N) return;
    const float shift = rows.targets[n] < 0 ? INFINITY : rows.logit(n, rows.targets[n]);
    if (thread_in_block() % kWarp == 0) shifts[n] = shift;
}

// Computes a row again, shifted by its largest logit. Returns s, and sets `loss`. The whole block must call it.
__device__ __forceinline__ float redo_row(const Softmaxes& rows, int64_t n, float& loss) {
    floatX* e = rows.e + n * rows.width;
    float largest = Max::kIdentity, sum = 0;
    for (int64_t token = thread_in_block() / kWarp; token < rows.V; token += kThreads / kWarp) {
        const float logit = rows.logit(n, token);
        largest = fmaxf(largest, logit);
        if (thread_in_block() % kWarp == 0) e[token] = round_to<floatX>(logit);
    }
    largest = block_reduce<Max>(largest);
    for (int64_t token = thread_in_block(); token < rows.V; token += kThreads) {
        e[token] = round_to<floatX>(expf(to_float(e[token]) - largest));
        sum += to_float(e[token]);
    }
    sum = block_reduce<Sum>(sum);
    loss = logf(sum) + largest - rows.logit(n, rows.targets[n]);
    return sum;
}

// A block has a row for each lane of a warp, and its warps share the partial sums of those rows.
__global__ void finish_softmaxes_kernel(float* losses, float* factors, const float* partials, Softmaxes rows,
                                        float scale) {
    __shared__ float of_warp[kThreads / kWarp][kWarp];
    const int warp = thread_in_block() / kWarp, lane = thread_in_block() % kWarp;
    const int64_t n = block_in_grid() * kWarp + lane;
    const int target = n < rows.N ? rows.targets[n] : -1;
    float sum = 0;
#pragma unroll 8
    for (int64_t i = warp; i < rows.width / kFusedSumColumns; i += kThreads / kWarp)
        sum += target < 0 ? 0 : partials[i * rows.N + n];
    of_warp[warp][lane] = sum;
    const float at_target = target < 0 ? 1 : to_float(rows.e[n * rows.width + target]);
    __syncthreads();
    sum = 0;
    for (const auto& sums : of_warp) sum += sums[lane];
    float loss = logf(sum / at_target);
    const int out_of_range = int(sum > kMostSum || at_target < kLeastTarget);
    for (int other = 0; other < kWarp; other++) {
        if (!__shfl_sync(0xffffffff, out_of_range, other)) continue;
        float its_loss = 0;
        const float its_sum = redo_row(rows, n - lane + other, its_loss);
        if (lane == other) sum = its_sum, loss = its_loss;
    }
    if (warp > 0 || n >= rows.N) return;
    losses[n] = target < 0 ? 0 : loss;
    factors[n] = target < 0 ? 0 : scale / sum;
    if (target < 0) return;
    floatX& e = rows.e[n * rows.width + target];
    e = round_to<floatX>(to_float(e) - sum);
}

__global__ void scale_rows_kernel(floatX* y, const floatX* x, const float* factors, int64_t count, int64_t C) {
    const int64_t index = thread_in_grid() * kPack;
    if (index >= count) return;
    Pack values = load(x + index);
    for (int i = 0; i < kPack; i++) values[i] *= factors[index / C];
    store(y + index, values);
}

}  // namespace

void Ops::output_layer(const OutputLayer& o) {
    State& s = *state_;
    const int64_t N = o.x.shape[0], C = o.x.shape[1], width = o.logits.shape[1];
    auto* per_row = reinterpret_cast<float*>(s.row_factors.data());  // the shifts, and then the factors
    const auto scale_into_dx = [&](In<2> values) {
        launch(s.stream, scale_rows_kernel, grid_for(N * C / kPack), o.dx.data, values.data, per_row, N * C, C);
    };
    const auto run = [&](int index) {
        if (index == 0) {
            linear(o.logits, o.x, {o.w, {}});
            cross_entropy_with_gradient(o.losses, o.logits, o.targets, o.V, o.scale);
            return linear_backward(o.dx, o.dw, o.logits, o.x, o.w);
        }
        const Softmaxes rows{o.logits.data, o.x.data, o.w.data, o.targets.data, N, C, width, o.V};
        launch(s.stream, target_logits_kernel, grid_for(N * kWarp), per_row, rows);
        if constexpr (kHasFusedProducts)
            fused_linear_exp({s.stream, s.multiprocessors, index - 1}, o.logits, s.scratch<float>(), o.x, o.w, per_row,
                             o.V);
        launch(s.stream, finish_softmaxes_kernel, {ceil_div(N, kWarp)}, o.losses.data, per_row, s.scratch<float>(),
               rows, o.scale);
        if (o.dw.data) scale_into_dx(o.x), linear_backward({}, o.dw, o.logits, o.dx, o.w);
        linear_backward(o.dx, {}, o.logits, o.x, o.w);
        scale_into_dx(o.dx);
    };
    const bool fits = width % kFusedSumColumns == 0 && N * int64_t{sizeof(float)} <= s.row_factors.bytes() &&
                      o.logits.size() / kFusedSumColumns * int64_t{sizeof(float)} <= s.scratch_memory.bytes();
    s.tuner.run(fmt::format("output layer {}x{}x{}", N, C, width),
                {1 + (fits ? fused_tilings(properties(s.device), N) : 0), run, {as_array(o.dx), as_array(o.losses)}});
}

}  // namespace llmc
