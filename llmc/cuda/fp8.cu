// A scale follows from the amax, which is known only once the whole matrix is written. So the kernel that writes it
// guesses that the scale will be the same as last time. A second kernel then makes the copies again if the guess was
// wrong, and otherwise ends at once. Guesses thus decide the speed and never the result, and no checkpoint holds them.
#include "llmc/cuda/fp8.cuh"

#include <cuda_fp8.h>

#include <utility>

#include "llmc/cuda/kernel.cuh"

namespace llmc {
namespace {

// A thread converts 8 x 8 values, and so transposes them in its registers. A warp is 4 such squares down and 8
// across, and a block 4 warps down and 2 across, so both copies are written in whole 32-byte sectors.
constexpr int kTile = 128, kLanesAcross = 8, kWarpsAcross = 2;
constexpr int kWarpRows = kWarp / kLanesAcross * kPack, kWarpColumns = kLanesAcross * kPack;
constexpr int kTileBlocksPerMultiprocessor = 8;

constexpr float kSmallestAmax = 1e-30F;  // keeps the scale of a matrix of zeros finite

// cuBLASLt wants each scale on a 16-byte boundary. The weights' follow those of the two other operands.
constexpr int64_t kScaleStride = 4, kFirstWeightScale = 2;

// A hash table with two floats an entry: the scale that the next pass will try, and the one that the last pass tried.
constexpr int64_t kGuesses = 16384;

// The least power of 4, or of 16 for E5M2, that brings the amax within the format. Such coarse steps cost a little
// range and no precision, and make a guess right most of the time. An amax that is not finite is passed on, so that
// the product shows it and the step is skipped.
template <__nv_fp8_interpretation_t Format>
__device__ __forceinline__ float scale_for(float amax) {
    constexpr float kLargest = Format == __NV_E4M3 ? 448 : 57344;
    constexpr uint32_t kStep = (Format == __NV_E4M3 ? 2 : 4) << 23, kOne = 0x3f800000 % kStep;  // in a float's bits
    if (!(amax < INFINITY)) return amax;
    const uint32_t least = __float_as_uint(fmaxf(amax, kSmallestAmax) / kLargest);
    return __uint_as_float((least - kOne + kStep - 1) / kStep * kStep + kOne);
}

// Four neighbours of a pack, as the bytes of a word.
template <__nv_fp8_interpretation_t Format>
__device__ __forceinline__ uint32_t four_fp8(const Pack& pack, int first, float factor) {
    const auto two = [&](int i) -> uint32_t {
        return __nv_cvt_float2_to_fp8x2(float2{pack[i] * factor, pack[i + 1] * factor}, __NV_SATFINITE, Format);
    };
    return two(first) | two(first + 2) << 16;
}

// Byte `byte` of each of four words.
__device__ __forceinline__ uint32_t gather_bytes(const uint32_t* words, int byte) {
    const uint32_t pair = byte | (byte + 4) << 4;
    return __byte_perm(__byte_perm(words[0], words[1], pair), __byte_perm(words[2], words[3], pair), 0x5410);
}

// A block keeps one column of tiles, and takes every `stripes`-th tile in it.
struct Tiles {
    int64_t rows, columns, stripes;

    Grid grid() const { return {ceil_div(columns, kTile) * stripes}; }
    __device__ __forceinline__ int64_t first_row() const {
        const int warp = thread_in_block() / kWarp, lane = thread_in_block() % kWarp;
        return block_in_grid() / ceil_div(columns, kTile) * kTile + warp / kWarpsAcross * kWarpRows +
               lane / kLanesAcross * kPack;
    }
    __device__ __forceinline__ int64_t column() const {
        const int warp = thread_in_block() / kWarp, lane = thread_in_block() % kWarp;
        return block_in_grid() % ceil_div(columns, kTile) * kTile + warp % kWarpsAcross * kWarpColumns +
               lane % kLanesAcross * kPack;
    }
};

Tiles tiles_of(In<2> values, int multiprocessors) {
    const auto [rows, columns] = values.shape;
    const int64_t stripes = multiprocessors * kTileBlocksPerMultiprocessor / ceil_div(columns, kTile);
    return {rows, columns, std::clamp<int64_t>(stripes, 1, ceil_div(rows, kTile))};
}

// Stores the FP8 copies of make(offset, the pack at each array + offset).
template <__nv_fp8_interpretation_t Format, class Make, class... T>
__device__ __forceinline__ void convert_tiles(const Quantized& to, float scale, const Tiles& tiles, Make make,
                                              const T*... arrays) {
    const int64_t column = tiles.column(), rows = tiles.rows, columns = tiles.columns;
    const float factor = 1 / scale;
#pragma unroll 1
    for (int64_t row = tiles.first_row(); row < rows && column < columns; row += tiles.stripes * kTile) {
        const int64_t corner = row * columns + column;
        uint32_t halves[2][kPack] = {};  // the left and the right of each row
        const auto convert = [&](int r, const auto&... packs) {
            const Pack pack = make(corner + r * columns, packs...);
            for (int half = 0; half < 2; half++) halves[half][r] = four_fp8<Format>(pack, 4 * half, factor);
        };
        with_packs<kPack>(corner, rows * columns, columns, convert, arrays...);
#pragma unroll
        for (int r = 0; r < kPack && to.plain; r++) {
            *reinterpret_cast<uint2*>(to.plain + corner + r * columns) = {halves[0][r], halves[1][r]};
        }
#pragma unroll
        for (int c = 0; c < kPack && to.transposed; c++) {
            *reinterpret_cast<uint2*>(to.transposed + (column + c) * rows + row) = {
                gather_bytes(halves[c / 4], c % 4), gather_bytes(halves[c / 4] + 4, c % 4)};
        }
    }
}

// FP32 builds compile these kernels and never run them.
constexpr int kResidentTileBlocks = kPrecision == DType::BF16 ? 2 : 1;

// E4M3 is for the forward pass, and E5M2 for the backward pass. Each warp of the latter leaves a row of partial sums.
template <__nv_fp8_interpretation_t Format, bool Gelu, bool Exact>
__global__ void __launch_bounds__(kThreads, kResidentTileBlocks)
    write_fp8_kernel(Quantized to, floatX* values, float* amax, float* partial_sums, float* guess, const floatX* pre,
                     Tiles tiles) {
    const float scale = guess[0];
    if (thread_in_grid() == 0) guess[1] = scale;
    Amax seen;
    Pack sum{};
    const auto record = [&](int64_t at, Pack pack) {
        if (Gelu) pack = store(values + at, pack);
        if (Format == __NV_E5M2) sum += pack;
        return seen.see(pack);
    };
    const auto forward = [&](int64_t at, Pack x) {
        for (int i = 0; i < kPack; i++) x[i] = mlp_activation<Exact>(x[i], FastSigmoid());
        return record(at, x);
    };
    const auto backward = [&](int64_t at, Pack grad, const Pack& x) {
        for (int i = 0; i < kPack; i++) grad[i] *= mlp_activation_slope<Exact>(x[i], FastSigmoid());
        return record(at, grad);
    };
    if (!Gelu) convert_tiles<Format>(to, scale, tiles, record, values);
    if (Gelu && Format == __NV_E4M3) convert_tiles<Format>(to, scale, tiles, forward, pre);
    if (Gelu && Format == __NV_E5M2) convert_tiles<Format>(to, scale, tiles, backward, values, pre);
    seen.record(amax);
    if (Format != __NV_E5M2) return;
    sum = warp_sum<kLanesAcross>(sum);
    if (thread_in_block() % kWarp >= kLanesAcross || tiles.column() >= tiles.columns) return;
    store(partial_sums + tiles.first_row() / kWarpRows * tiles.columns + tiles.column(), sum);
}

template <__nv_fp8_interpretation_t Format>
auto writing_kernel(bool gelu, bool exact) {
    if (!gelu) return write_fp8_kernel<Format, false, false>;
    return exact ? write_fp8_kernel<Format, true, true> : write_fp8_kernel<Format, true, false>;
}

template <__nv_fp8_interpretation_t Format>
__global__ void __launch_bounds__(kThreads, kResidentTileBlocks)
    quantize_kernel(Quantized to, const floatX* values, const float* amax, float* guess, Tiles tiles) {
    const float scale = scale_for<Format>(*amax);
    if (thread_in_grid() == 0) *to.scale = scale;
    if (thread_in_grid() == 0 && guess) guess[0] = scale;
    if (guess && guess[1] == scale) return;
    convert_tiles<Format>(
        to, scale, tiles, [](int64_t /*at*/, const Pack& pack) { return pack; }, values);
}

}  // namespace

Fp8Operands::Memory Fp8Operands::lay_out(Arena& arena, const OpsConfig& config) {
    if (config.fp8_weights.empty()) return {};
    int64_t widest = 0, weights = 0;
    for (const auto& [rows, columns] : config.fp8_weights) {
        widest = std::max(widest, config.attention.B * config.attention.T * std::max(rows, columns));
        weights = config.keep_fp8_weights ? weights + 2 * rows * columns : std::max(weights, rows * columns);
    }
    const int64_t scales = kFirstWeightScale + 2 * int64_t(config.fp8_weights.size());
    return {arena.take<uint8_t>(widest).data, arena.take<uint8_t>(2 * widest).data, arena.take<uint8_t>(weights).data,
            arena.take<float>(scales * kScaleStride).data, arena.take<float>(2 * kGuesses).data};
}

int64_t Fp8Operands::workspace_bytes(const OpsConfig& config) {
    Arena arena;
    lay_out(arena, config);
    return arena.used();
}

Fp8Operands::Fp8Operands(Device& device, const OpsConfig& config)
    : stream_(compute_stream(device)),
      multiprocessors_(properties(device).multiProcessorCount),
      keeps_weights_(config.keep_fp8_weights),
      exact_gelu_(config.exact_gelu),
      buffer_(device, workspace_bytes(config), "the FP8 operands") {
    Arena arena(buffer_.data());
    memory_ = lay_out(arena, config);
    if (memory_.guesses) device.zero(memory_.guesses, 2 * kGuesses * sizeof(float));
}

float* Fp8Operands::reset_amax(OperandOut values) {
    if (values.data == written_input_) written_input_ = nullptr;
    if (values.data == written_gradient_) written_gradient_ = nullptr;
    if (values.amax) check(cudaMemsetAsync(values.amax, 0, sizeof(float), stream_), "clear memory");
    return values.amax;
}

void Fp8Operands::quantize(const Quantized& to, OperandIn values, float* guess) const {
    const Tiles tiles = tiles_of(values, multiprocessors_);
    launch(stream_, to.type == CUDA_R_8F_E4M3 ? quantize_kernel<__NV_E4M3> : quantize_kernel<__NV_E5M2>, tiles.grid(),
           to, values.data, values.amax, guess, tiles);
}

int64_t Fp8Operands::write(const Quantized& to, OperandOut values, In<2> pre, float* partial_sums) {
    const auto forward = writing_kernel<__NV_E4M3>(pre.data != nullptr, exact_gelu_);
    const auto backward = writing_kernel<__NV_E5M2>(pre.data != nullptr, exact_gelu_);
    float* guess = memory_.guesses + 2 * (mix64(values.site) % kGuesses);
    const Tiles tiles = tiles_of(values, multiprocessors_);
    launch(stream_, to.type == CUDA_R_8F_E4M3 ? forward : backward, tiles.grid(), to, values.data, reset_amax(values),
           partial_sums, guess, pre.data, tiles);
    quantize(to, values, guess);
    return tiles.stripes * kTile / kWarpRows;
}

Quantized Fp8Operands::input_copy(bool transposed) const {
    return {transposed ? nullptr : memory_.input, transposed ? memory_.input : nullptr, memory_.scales, CUDA_R_8F_E4M3};
}

Quantized Fp8Operands::gradient_copy(int64_t size) const {
    return {memory_.gradient, memory_.gradient + size, memory_.scales + kScaleStride, CUDA_R_8F_E5M2};
}

void Fp8Operands::write_input(OperandOut y, In<2> pre, bool transposed) {
    write(input_copy(transposed), y, pre, nullptr);
    written_input_ = y.data;
    written_transposed_ = transposed;
}

int64_t Fp8Operands::write_gradient(OperandOut dy, In<2> pre, float* partial_sums) {
    const int64_t rows = write(gradient_copy(dy.size()), dy, pre, partial_sums);
    written_gradient_ = dy.data;
    return rows;
}

Quantized Fp8Operands::input(OperandIn x, bool transposed) {
    const bool ready = std::exchange(written_input_, nullptr) == x.data && written_transposed_ == transposed;
    if (!ready) quantize(input_copy(transposed), x);
    return input_copy(transposed);
}

Quantized Fp8Operands::gradient(OperandIn dy) {
    if (std::exchange(written_gradient_, nullptr) != dy.data) quantize(gradient_copy(dy.size()), dy);
    return gradient_copy(dy.size());
}

// A matrix's amax is measured at its first use after an update. If its copies are kept, both are made then too.
Quantized Fp8Operands::weight(OperandIn w, bool transposed) {
    if (weights_.count(w.site) == 0) {
        float* amax = memory_.scales + (kFirstWeightScale + 2 * int64_t(weights_.size())) * kScaleStride;
        uint8_t* plain = memory_.weights + kept_bytes_;
        Quantized copy{plain, keeps_weights_ ? plain + w.size() : plain, amax + kScaleStride, CUDA_R_8F_E4M3};
        weights_.emplace(w.site, KnownWeight{amax, copy});
        if (keeps_weights_) kept_bytes_ += 2 * w.size();
        if (!keeps_weights_) (transposed ? copy.plain : copy.transposed) = nullptr;
        write(copy, {Out<2>{const_cast<floatX*>(w.data), w.shape}, amax, ~w.site}, {}, nullptr);
        return copy;
    }
    auto [amax, copy] = weights_.at(w.site);
    if (keeps_weights_) return copy;
    (transposed ? copy.plain : copy.transposed) = nullptr;
    quantize(copy, {In<2>(w), amax});
    return copy;
}

void Fp8Operands::forget_weights() {
    weights_.clear();
    kept_bytes_ = 0;
}

}  // namespace llmc
