// A block holds a whole row in its threads' registers, `Slices` packs a thread, so memory is read once.
#include <algorithm>

#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

constexpr int kMostThreads = 512;

__device__ __forceinline__ int column_of(int slice) { return (slice * threads_in_block() + thread_in_block()) * kPack; }

// A thread's packs of a row. Those past column C are zeros.
template <int Slices>
__device__ __forceinline__ void fetch_row(Packed<floatX> (&packs)[Slices], const floatX* row, int C) {
#pragma unroll
    for (int s = 0; s < Slices; s++) packs[s] = column_of(s) < C ? fetch(row + column_of(s)) : Packed<floatX>{};
}

// With a branch, first writes sum = x + branch and normalises that. Only the kernel that `Drops` pays for the hashing.
template <int Slices, bool Drops>
__global__ void __launch_bounds__(kMostThreads)
    layernorm_kernel(floatX* y, float* amax, float* stats, floatX* sum, const floatX* x, const floatX* branch,
                     NormWeights w, Dropout dropout, int64_t N, int C) {
    Amax seen;
#pragma unroll 1
    for (int64_t n = block_in_grid(); n < N; n += blocks_in_grid()) {
        const int64_t row = n * C;
        Packed<floatX> inputs[Slices], branches[Slices];
        fetch_row(inputs, x + row, C);
        fetch_row(branches, branch + (branch ? row : 0), branch ? C : 0);
        Pack values[Slices];
        float total = 0;
#pragma unroll
        for (int s = 0; s < Slices; s++) {
            values[s] = unpack(inputs[s]);
            const Pack added = unpack(branches[s]);
            values[s] += Drops ? dropped(added, dropout, dropout.first_row * C + row + column_of(s)) : added;
            if (branch && column_of(s) < C) values[s] = store(sum + row + column_of(s), values[s]);
            for (int i = 0; i < kPack; i++) total += values[s][i];
        }
        const float mean = w.centers ? block_reduce<Sum>(total) / float(C) : 0;

        float squares = 0;
#pragma unroll
        for (int s = 0; s < Slices; s++) {
            if (column_of(s) >= C) continue;
            for (int i = 0; i < kPack; i++) squares += (values[s][i] - mean) * (values[s][i] - mean);
        }
        const float rstd = rsqrtf(block_reduce<Sum>(squares) / float(C) + w.epsilon);

#pragma unroll
        for (int s = 0; s < Slices; s++) {
            const int c = column_of(s);
            if (c >= C) continue;
            const Pack g = load(w.gain.data + c), b = w.bias.data ? load(w.bias.data + c) : Pack{};
            for (int i = 0; i < kPack; i++) values[s][i] = (values[s][i] - mean) * rstd * g[i] + b[i];
            seen.see(store(y + row + c, values[s]));
        }
        if (thread_in_block() == 0) *reinterpret_cast<float2*>(stats + 2 * n) = {mean, rstd};
    }
    seen.record(amax);
}

// The blocks of kMostThreads that a multiprocessor holds at once. The compiler is told, and budgets registers for it.
LLMC_HOST_DEVICE constexpr int backward_blocks(int slices) { return slices == 1 && kPrecision == DType::BF16 ? 2 : 1; }

// A block walks many rows, and its threads keep their columns, so they can sum three things over those rows: dgain,
// dbias, and the old dx. Each block leaves one row of each in `partials`.
template <int Slices>
__global__ void __launch_bounds__(kMostThreads, backward_blocks(Slices))
    layernorm_backward_kernel(floatX* dx, float* amax, float* partials, bool adds, const floatX* dy, const floatX* x,
                              const float* stats, const floatX* gain, bool centers, int64_t N, int C) {
    // The widest rows have too few registers. Their sums stay in `partials`, and they load a value where they use it.
    constexpr bool kSumsInRegisters = Slices <= 2;
    Pack column_sums[3][Slices] = {};
    const auto place = [&](int sum, int s) {
        return partials + (sum * blocks_in_grid() + block_in_grid()) * C + column_of(s);
    };
    const auto store_sums = [&] {
#pragma unroll
        for (int i = 0; i < 3 * Slices; i++) {
            if (column_of(i / 3) < C) store(place(i % 3, i / 3), column_sums[i % 3][i / 3]);
        }
    };
    const auto add_to_sum = [&](int sum, int s, Pack values) {
        if (kSumsInRegisters) column_sums[sum][s] += values;
        if (!kSumsInRegisters) store(place(sum, s), values += load(place(sum, s)));
    };
    if (!kSumsInRegisters) store_sums();

    Amax seen;
#pragma unroll 1
    for (int64_t n = block_in_grid(); n < N; n += blocks_in_grid()) {
        const int64_t row = n * C;
        Packed<floatX> inputs[Slices], doutputs[Slices], dinputs[Slices];
        fetch_row(inputs, x + row, C);
        fetch_row(doutputs, dy + row, C);
        fetch_row(dinputs, dx + row, adds ? C : 0);
        const auto slice = [&](const Packed<floatX>* fetched, const floatX* matrix, int s) {
            return kSumsInRegisters ? unpack(fetched[s]) : load(matrix + row + column_of(s));
        };
        const float mean = stats[2 * n], rstd = stats[2 * n + 1];
        Pack dinput[Slices] = {};
        float sums[2] = {};  // of dnormal, and of dnormal * normal
#pragma unroll
        for (int s = 0; s < Slices; s++) {
            if (column_of(s) >= C) continue;
            const Pack input = slice(inputs, x, s), doutput = slice(doutputs, dy, s), g = load(gain + column_of(s));
            if (adds || kSumsInRegisters) dinput[s] = slice(dinputs, dx, s);
            add_to_sum(2, s, dinput[s]);
            add_to_sum(1, s, doutput);
            Pack dgain;
            for (int i = 0; i < kPack; i++) {
                const float normal = (input[i] - mean) * rstd, dnormal = doutput[i] * g[i];
                dgain[i] = doutput[i] * normal;
                dinput[s][i] += dnormal * rstd;
                sums[0] += dnormal;
                sums[1] += dnormal * normal;
            }
            add_to_sum(0, s, dgain);
        }
        block_reduce<Sum>(sums);
        if (!centers) sums[0] = 0;
        const float per_column = rstd / float(C);
#pragma unroll
        for (int s = 0; s < Slices; s++) {
            if (column_of(s) >= C) continue;
            const Pack input = slice(inputs, x, s);
            for (int i = 0; i < kPack; i++) dinput[s][i] -= (sums[0] + (input[i] - mean) * rstd * sums[1]) * per_column;
            seen.see(store(dx + row + column_of(s), dinput[s]));
        }
    }
    if (kSumsInRegisters) store_sums();
    seen.record(amax);
}

// Calls run(slices, threads) with the fewest slices that cover a row. Four cover the widest, 16,384.
template <class Run>
void with_row_shape(int64_t C, Run run) {
    const auto with = [&](auto slices) { run(slices, int(round_up(ceil_div(C / kPack, slices()), kWarp))); };
    const int64_t slices = ceil_div(C / kPack, kMostThreads);
    if (slices == 1) return with(std::integral_constant<int, 1>());
    if (slices == 2) return with(std::integral_constant<int, 2>());
    with(std::integral_constant<int, 4>());
}

void normalize(Ops::State& s, const NormActivations& a, const floatX* x, const floatX* branch, const NormWeights& w,
               const Dropout& dropout) {
    const int64_t N = a.x.shape[0], C = a.x.shape[1];
    with_row_shape(C, [&](auto slices, int threads) {
        const int64_t blocks = a.y.amax ? std::min(N, 2 * s.multiprocessors * kThreadsPerMultiprocessor / threads) : N;
        constexpr int kSlices = decltype(slices)::value;
        launch(s.stream, dropout.is_on() ? layernorm_kernel<kSlices, true> : layernorm_kernel<kSlices, false>,
               {blocks, threads}, a.y.data, s.fp8.reset_amax(a.y), a.stats.data, a.x.data, x, branch, w, dropout, N,
               int(C));
    });
}

// Returns how many rows of each partial sum it has left in the scratch. That number fixes the order of the sums, so it
// follows from the shape and the card alone.
int64_t normalize_backward(Ops::State& s, OperandOut dx, bool adds, In<2> dy, const NormActivations& a,
                           const NormWeights& w) {
    const int64_t N = dx.shape[0], C = dx.shape[1];
    int64_t blocks = 0;
    with_row_shape(C, [&](auto slices, int threads) {
        const int64_t resident = backward_blocks(slices()) * kMostThreads / threads;
        blocks = s.partial_rows(std::min(N, resident * s.multiprocessors), 3 * C);
        launch(s.stream, layernorm_backward_kernel<decltype(slices)::value>, {blocks, threads}, dx.data,
               s.fp8.reset_amax(dx), s.scratch<float>(), adds, dy.data, a.x.data, a.stats.data, w.gain.data, w.centers,
               N, int(C));
    });
    return blocks;
}

}  // namespace

void Ops::layernorm(const NormActivations& a, const NormWeights& w) { normalize(*state_, a, a.x.data, nullptr, w, {}); }

void Ops::add_layernorm(const NormActivations& a, In<2> residual, In<2> branch, const NormWeights& w,
                        const Dropout& dropout) {
    normalize(*state_, a, residual.data, branch.data, w, dropout);
}

void Ops::layernorm_backward(OperandOut dx, const NormGradients& dw, In<2> dy, const NormActivations& a,
                             const NormWeights& w) {
    const int64_t rows = normalize_backward(*state_, dx, false, dy, a, w);
    add_partial_rows(*state_, {dw.gain, dw.bias}, state_->scratch<float>(), rows);
}

void Ops::branch_layernorm_backward(OperandOut dx, const Grad<1>& dbranch_bias, const NormGradients& dw, In<2> dy,
                                    const NormActivations& a, const NormWeights& w, const Dropout& dropout) {
    // The norm's kernel has no registers left for the hashing.
    if (dropout.is_on() && dbranch_bias.data) add_dropped_column_sums(*state_, dbranch_bias, dx, dropout);
    const int64_t rows = normalize_backward(*state_, dx, true, dy, a, w);
    if (dropout.is_on()) return add_partial_rows(*state_, {dw.gain, dw.bias}, state_->scratch<float>(), rows);
    add_partial_rows(*state_, {dw.gain, dw.bias, dbranch_bias}, state_->scratch<float>(), rows);
}

}  // namespace llmc
