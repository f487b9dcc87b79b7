// Helpers that the CPU kernels share. Kernels compute in FP32 and store floatX, so one source serves both precisions.
// Work is split into tasks by shape alone, never by the number of threads, so the thread count cannot change a result.
#pragma once
#include <algorithm>

#include "llmc/base/host.h"
#include "llmc/base/parallel.h"
#include "llmc/base/simd.h"
#include "llmc/formulas.h"

namespace llmc {

struct Ops::State {
    DeviceBuffer muon_memory;
    bool exact_gelu;
};

// Elements in a task: enough to outweigh the cost of starting it, few enough to stay in the second-level cache.
constexpr int64_t kTaskElements = 16384;

// Elements in a buffer on the stack. Several such buffers fit in the first-level cache.
constexpr int64_t kChunk = 1024;

// GCC does not vectorise a copy of a struct, so these reach a BF16 value through its field.
LLMC_INLINE float load(const float& from) { return from; }
LLMC_INLINE float load(const bf16& from) { return to_float(bf16{from.bits}); }
LLMC_INLINE void store(float& to, float value) { to = value; }
LLMC_INLINE void store(bf16& to, float value) { to.bits = round_to<bf16>(value).bits; }

template <class T>
Array array_of(const T* data, int64_t count) {
    return {reinterpret_cast<std::byte*>(const_cast<T*>(data)), kDTypeOf<T>, count};
}

// Working memory that only grows. Kernels keep one for each thread, so that a task allocates nothing.
class Scratch {
public:
    template <class T = float>
    T* get(int64_t count) {
        const int64_t bytes = count * int64_t{sizeof(T)};
        if (bytes > bytes_) {
            memory_ = allocate_host(bytes, "a kernel's working memory");
            bytes_ = bytes;
        }
        return reinterpret_cast<T*>(memory_.get());
    }

private:
    HostMemory memory_;
    int64_t bytes_ = 0;
};

template <class Row>
void for_each_row(int64_t rows, int64_t width, Row row) {
    parallel_ranges(rows, ceil_div(kTaskElements, width), [&](int64_t begin, int64_t end) {
        for (int64_t n = begin; n < end; n++) row(n);
    });
}

// Reduces term(0) ... term(count - 1) through `Lanes` partial results. Spelling out that order lets the loop vectorise
// without fast-math, and gives the same bits at every vector width.
template <int Lanes = 16, class Term, class Fold>
LLMC_INLINE float fold_lanes(int64_t count, float start, Term term, Fold fold) {
    float lanes[Lanes];
    std::fill_n(lanes, Lanes, start);
    int64_t i = 0;
    for (; i + Lanes <= count; i += Lanes) {
#pragma omp simd
        for (int lane = 0; lane < Lanes; lane++) lanes[lane] = fold(lanes[lane], term(i + lane));
    }
    for (int lane = 0; i + lane < count; lane++) lanes[lane] = fold(lanes[lane], term(i + lane));
#pragma GCC unroll 5
    for (int width = Lanes / 2; width > 0; width /= 2) {
        for (int lane = 0; lane < width; lane++) lanes[lane] = fold(lanes[lane], lanes[lane + width]);
    }
    return lanes[0];
}

template <int Lanes = 16, class Term>
LLMC_INLINE float sum_of(int64_t count, Term term) {
    return fold_lanes<Lanes>(count, 0, term, [](float a, float b) { return a + b; });
}

template <class T>
LLMC_INLINE float max_of(const T* values, int64_t count) {
    return fold_lanes(
        count, -INFINITY, [&](int64_t i) { return load(values[i]); }, [](float a, float b) { return b > a ? b : a; });
}

// e^x to about one unit in the last place, in a form that vectorises; NaN stays NaN.
// Below e^-60 it is 0, which keeps slow subnormal numbers out of the products downstream.
LLMC_INLINE float exp_approx(float x) {
    constexpr float kLimit = 60, kRounder = 0x1.8p23F;
    // The choices are made on the bits. Given comparisons, GCC computes each case apart and then blends them all.
    const auto bits = bit_cast<uint32_t>(x), sign = bits & 0x80000000;
    const auto clamped = bit_cast<float>(sign | std::min(int32_t(bits - sign), bit_cast<int32_t>(kLimit)));
    const float shifted = clamped * 1.44269504F + kRounder;  // its low bits hold k = round(x / ln 2)
    const float k = shifted - kRounder;
    const float r = (clamped - k * 0.693359375F) + k * 2.12194440e-4F;  // ln 2 in two parts
    const float tail = 1.F / 6 + r * (1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040))));
    const auto two_to_k = bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
    const auto result = bit_cast<uint32_t>((1 + r + r * r * (0.5F + r * tail)) * two_to_k);
    return bit_cast<float>((result & -uint32_t{x >= -kLimit}) | -uint32_t{std::isnan(x)});
}

// The values as floats: the array itself if it is FP32, or else a widened copy in `buffer`.
float* as_floats(const Array& values, float* buffer);

// to = values, rounded with the same noise as on a GPU. `index` is the global index of the first element.
void store_stochastically(const Array& to, const float* values, RoundingKey key, int64_t index);
void store_stochastically(const Array& to, const float* values, WeightNoise noise, int64_t index);

void store_row(floatX* to, const float* values, int64_t count);
void store_sum(floatX* to, const floatX* a, const floatX* b, int64_t count);
void add_row(float* sum, const floatX* row, int64_t count);
void add_array(float* sum, const Array& values);
void dropout_row(floatX* y, const floatX* x, int64_t C, Dropout dropout, int64_t n);  // of row n
void add_dropped_row(float* sum, const floatX* x, int64_t C, Dropout dropout, int64_t n);
void gelu_row(floatX* y, const floatX* x, int64_t count, bool exact);
void gelu_backward_row(floatX* dx, const float* dy, const floatX* x, int64_t count, bool exact);  // dx = dy GELU'(x)

// total[first ... first + count) += values, which this may overwrite.
template <int Rank>
void add_to_gradient(const Grad<Rank>& total, int64_t first, float* values, int64_t count) {
    const Array sums = Array{total.data, total.dtype}.part(first, count);
    if (!total.begins) add_array(values, sums);
    store_stochastically(sums, values, total.key, total.first_index + first);
}

// Sums over rows into gradients of one width. add(sums, n) adds row n's terms to `sums`, which holds a partial sum for
// each of the totals, one after the other. That of an absent total is dropped.
void add_over_rows(std::initializer_list<Grad<1>> totals, std::array<int64_t, 2> rows_and_width,
                   const std::function<void(float* sums, int64_t n)>& add);

struct Sigmoid {
    LLMC_INLINE float operator()(float x) const { return 1 / (1 + exp_approx(-x)); }
};

}  // namespace llmc
