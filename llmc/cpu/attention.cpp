// Causal attention, one head in each task. Scores exist for one band of queries at a time, so memory is linear in T.
// A band reads the keys from the start of its first query's document on.
#include "llmc/base/convert.h"
#include "llmc/cpu/gemm.h"

namespace llmc {
namespace {

constexpr int64_t kBand = 64;

// Where one head of one sequence lies.
struct Head {
    int64_t T, D, C;
    int64_t y, q, k, v;        // offsets: y in the (N, C) tensors, the others in the (N, 3C) ones
    const int32_t* positions;  // null if the sequence is one document
    float* lses;
    int64_t lse_stride;
    float scale;

    Head(const AttentionActivations& a, const AttentionShape& s, int64_t index)
        : T(s.T),
          D(s.D),
          C(s.H * s.D),
          y(index / s.H * T * C + index % s.H * D),
          q(index / s.H * T * 3 * C + index % s.H * D),
          k(q + C),
          v(k + C),
          positions(a.documents ? a.documents.positions + index / s.H * T : nullptr),
          lses(a.lse.data + (positions ? index / s.H * T * s.H + index % s.H : index * T)),
          lse_stride(positions ? s.H : 1),
          scale(1 / sqrtf(float(D))) {}

    float& lse(int64_t t) const { return lses[t * lse_stride]; }

    // The keys that the query at t sees, counted from `first_key`.
    Range visible(int64_t t, int64_t first_key) const {
        return {(positions ? t - positions[t] : 0) - first_key, t + 1 - first_key};
    }

    // Where the keys of the band at t begin. oneDNN compiles a kernel for each size, so the sizes are kept few.
    int64_t first_key(int64_t t) const { return visible(t, 0).begin / (kBand / 2) * (kBand / 2); }
};

// Every band reads the keys and values again. Copied side by side, they stay in the cache.
template <class T>
const T* gather(const floatX* from, const Head& h, Scratch& scratch) {
    T* rows = scratch.get<T>(h.T * h.D);
    for (int64_t t = 0; t < h.T; t++) convert(array_of(rows + t * h.D, h.D), array_of(from + t * 3 * h.C, h.D));
    return rows;
}

// Stores `count` dense rows of a head into a tensor whose rows are `stride` apart.
void scatter(floatX* to, int64_t stride, const float* rows, int64_t count, int64_t D) {
    for (int64_t t = 0; t < count; t++) store_row(to + t * stride, rows + t * D, D);
}

void hide_others(float* scores, Range visible, int64_t width) {
    std::fill(scores, scores + visible.begin, -INFINITY);
    std::fill(scores + visible.end, scores + width, -INFINITY);
}

// Turns the `visible` scores into probabilities and the rest into 0. Returns the log of the denominator.
LLMC_VECTORIZED float softmax_row(float* scores, float scale, Range visible, int64_t width) {
    hide_others(scores, visible, width);
    const float largest = max_of(scores, width);
    for (int64_t j = 0; j < width; j++) scores[j] = exp_approx((scores[j] - largest) * scale);
    const float sum = sum_of(width, [&](int64_t j) { return scores[j]; }), inverse = 1 / sum;
    for (int64_t j = 0; j < width; j++) scores[j] *= inverse;
    return largest * scale + logf(sum);
}

// From the scores and the probabilities' gradients `dp`, makes the probabilities `p` and the scores' gradients `ds`.
LLMC_VECTORIZED void softmax_backward_row(floatX* __restrict p, floatX* __restrict ds, float* __restrict scores,
                                          const float* __restrict dp, float scale, float lse, Range visible,
                                          int64_t width) {
    hide_others(scores, visible, width);
    for (int64_t j = 0; j < width; j++) scores[j] = exp_approx(scores[j] * scale - lse);
    const float mean = sum_of(width, [&](int64_t j) { return scores[j] * dp[j]; });
    for (int64_t j = 0; j < width; j++) {
        store(p[j], scores[j]);
        store(ds[j], scores[j] * (dp[j] - mean) * scale);
    }
}

// The probabilities and the values stay in FP32, so that y is rounded only once.
void head_forward(floatX* y, const floatX* qkv, const Head& h) {
    thread_local Scratch scratch[3];
    const Matrix q(qkv + h.q, 3 * h.C), keys_t(gather<floatX>(qkv + h.k, h, scratch[0]), h.D, true);
    const Matrix v(gather<float>(qkv + h.v, h, scratch[1]), h.D);
    float *out = scratch[2].get(kBand * (h.D + h.T)), *p = out + kBand * h.D;
    for (int64_t first = 0; first < h.T; first += kBand) {
        const int64_t rows = std::min(kBand, h.T - first), key = h.first_key(first), keys = first + rows - key;
        gemm(p, keys, {q.from(first, 0), keys_t.from(0, key), rows, keys, h.D});
        for (int64_t i = 0; i < rows; i++)
            h.lse(first + i) = softmax_row(p + i * keys, h.scale, h.visible(first + i, key), keys);
        gemm(out, h.D, {{p, keys}, v.from(key, 0), rows, h.D, keys});
        scatter(y + h.y + first * h.C, h.C, out, rows, h.D);
    }
}

void head_backward(floatX* dqkv, const floatX* dy, const floatX* qkv, const Head& h) {
    const int64_t T = h.T, D = h.D, stride = 3 * h.C;
    thread_local Scratch scratch[4];
    const floatX *k = gather<floatX>(qkv + h.k, h, scratch[0]), *v = gather<floatX>(qkv + h.v, h, scratch[1]);
    float *dq = scratch[2].get(kBand * D + 2 * T * (D + kBand)), *dk = dq + kBand * D, *dv = dk + T * D;
    float *scores = dv + T * D, *dp = scores + kBand * T;
    floatX *p = scratch[3].get<floatX>(2 * kBand * T), *ds = p + kBand * T;
    // The last band goes first, and overwrites dk and dv for its keys. The other bands add to them.
    const int64_t last = (T - 1) / kBand * kBand;
    for (float* sums : {dk, dv}) std::fill_n(sums, h.first_key(last) * D, 0.F);
    for (int64_t first = last; first >= 0; first -= kBand) {
        const int64_t rows = std::min(kBand, T - first), key = h.first_key(first), keys = first + rows - key;
        const Matrix q(qkv + h.q + first * stride, stride), dout(dy + h.y + first * h.C, h.C);
        gemm(scores, keys, {q, {k + key * D, D, true}, rows, keys, D});
        gemm(dp, keys, {dout, {v + key * D, D, true}, rows, keys, D});
        for (int64_t t = first, at = 0; t < first + rows; t++, at += keys)
            softmax_backward_row(p + at, ds + at, scores + at, dp + at, h.scale, h.lse(t), h.visible(t, key), keys);
        gemm(dq, D, {{ds, keys}, {k + key * D, D}, rows, D, keys});
        gemm(dk + key * D, D, {{ds, keys, true}, q, keys, D, rows, first < last});
        gemm(dv + key * D, D, {{p, keys, true}, dout, keys, D, rows, first < last});
        scatter(dqkv + h.q + first * stride, stride, dq, rows, D);
    }
    scatter(dqkv + h.k, stride, dk, T, D);
    scatter(dqkv + h.v, stride, dv, T, D);
}

// One new token is too little work for a library's packing to pay.
LLMC_VECTORIZED void head_from_cache(floatX* y, const floatX* qkv, const Head& h, int64_t past) {
    const int64_t stride = 3 * h.C;
    const floatX *q = qkv + h.q, *first = qkv - past * stride;
    thread_local Scratch scratch;
    float *out = scratch.get(h.D + round_up(past + 1, kChunk)), *p = out + h.D;
    for (int64_t t = 0; t <= past; t++) {
        const floatX* k = first + t * stride + h.k;
        // The weights have pushed these rows out of the cache, and they lie too far apart for the CPU to fetch ahead.
        const floatX* later = first + std::min(t + 8, past) * stride;
        for (int64_t d = 0; d < h.D; d += 64 / int64_t{sizeof(floatX)}) {
            __builtin_prefetch(later + h.k + d);
            __builtin_prefetch(first + t * stride + h.v + d);
        }
        p[t] = sum_of(h.D, [&](int64_t d) { return load(q[d]) * load(k[d]); });
    }
    softmax_row(p, h.scale, {0, past + 1}, past + 1);
    std::fill_n(out, h.D, 0.F);
    for (int64_t t = 0; t <= past; t++) {
        const floatX* v = first + t * stride + h.v;
        for (int64_t d = 0; d < h.D; d++) out[d] += p[t] * load(v[d]);
    }
    store_row(y + h.y, out, h.D);
}

}  // namespace

void Ops::attention(const AttentionActivations& a) {
    const auto s = AttentionShape::of(a);
    floatX* cached = a.position ? a.cache.slice(*a.position, 1).data : nullptr;
    if (cached) std::copy_n(a.qkv.data, a.qkv.size(), cached);
    parallel_for(s.B * s.H, [&](int64_t index) {
        if (cached) return head_from_cache(a.y.data, cached, Head(a, s, index), *a.position);
        head_forward(a.y.data, a.qkv.data, Head(a, s, index));
    });
}

void Ops::attention_backward(OperandOut dqkv, const Grad<1>& dbias, In<2> dy, const AttentionActivations& a,
                             Out<2> /*spare*/) {
    const auto s = AttentionShape::of(a);
    parallel_for(s.B * s.H, [&](int64_t index) { head_backward(dqkv.data, dy.data, a.qkv.data, Head(a, s, index)); });
    add_column_sums(dbias, dqkv);
}

}  // namespace llmc
