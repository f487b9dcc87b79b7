// Loops that move runs of values between FP32 and the type that they are stored in.
#include "llmc/base/convert.h"
#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

LLMC_VECTORIZED void round_chunk(bf16* to, const float* values, int64_t count, RoundingKey key, int64_t index) {
    uint64_t groups[kChunk / 4];
    uint16_t noise[kChunk];
    for (int64_t i = 0; i < count / 4; i++) groups[i] = key.noise(index / 4 + i);
    memcpy(noise, groups, count * sizeof(uint16_t));
    for (int64_t i = 0; i < count; i++) to[i].bits = round_stochastically(values[i], noise[i]).bits;
}

LLMC_VECTORIZED void round_chunk(bf16* to, const float* values, int64_t count, WeightNoise noise, int64_t index) {
    for (int64_t i = 0; i < count;) {
        const int64_t left_in_run = WeightNoise::kRun - (index + i - noise.first_index) % WeightNoise::kRun;
        const int64_t end = std::min(count, i + left_in_run);
        for (uint32_t position = noise.position(index + i); i < end; i++, position++)
            to[i].bits = round_stochastically(values[i], noise.at(position)).bits;
    }
}

template <class Noise>
void store_chunks(const Array& to, const float* values, Noise noise, int64_t index) {
    if (to.dtype == DType::FP32) {
        if (to.data != array_of(values, 0).data) memcpy(to.data, values, to.bytes());
        return;
    }
    for (int64_t i = 0; i < to.count; i += kChunk)
        round_chunk(reinterpret_cast<bf16*>(to.at(i)), values + i, std::min(kChunk, to.count - i), noise, index + i);
}

}  // namespace

float* as_floats(const Array& values, float* buffer) {
    if (values.dtype == DType::FP32) return reinterpret_cast<float*>(values.data);
    convert(array_of(buffer, values.count), values);
    return buffer;
}

void store_stochastically(const Array& to, const float* values, RoundingKey key, int64_t index) {
    store_chunks(to, values, key, index);
}

void store_stochastically(const Array& to, const float* values, WeightNoise noise, int64_t index) {
    store_chunks(to, values, noise, index);
}

void store_row(floatX* to, const float* values, int64_t count) {
    if (static_cast<void*>(to) != values) convert(array_of(to, count), array_of(values, count));
}

LLMC_VECTORIZED void store_sum(floatX* to, const floatX* a, const floatX* b, int64_t count) {
    for (int64_t i = 0; i < count; i++) store(to[i], load(a[i]) + load(b[i]));
}

LLMC_VECTORIZED void add_row(float* sum, const floatX* row, int64_t count) {
    for (int64_t i = 0; i < count; i++) sum[i] += load(row[i]);
}

LLMC_VECTORIZED void add_array(float* sum, const Array& values) {
    if (values.dtype == kPrecision) return add_row(sum, reinterpret_cast<const floatX*>(values.data), values.count);
    const auto* row = reinterpret_cast<const float*>(values.data);
    for (int64_t i = 0, count = values.count; i < count; i++) sum[i] += row[i];
}

}  // namespace llmc
