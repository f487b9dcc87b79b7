// Causal attention, one head in each task. Scores exist for one band of queries at a time, so memory is linear in T.
// A band reads the keys from the start of its first query's document on.
#include "llmc/base/convert.h"
#include "llmc/cpu/gemm.h"

namespace llmc {
namespace {

constexpr int64_t kBand = 64;

// Where one head of one sequence lies.
struct Head {
    int64_t T, D, C, stride;   // the last two are the widths of y and of qkv
    int64_t y, q, k, v;        // offsets: the first in y, the others in qkv
    const int32_t* positions;  // null if the sequence is one document
    float* lses;
    int64_t lse_stride;
    float scale;

    Head(const AttentionActivations& a, const AttentionShape& s, int64_t index)
        : T(s.T),
          D(s.D),
          C(s.H * s.D),
          stride(s.qkv_width()),
          y(index / s.H * T * C + index % s.H * D),
          q(index / s.H * T * stride + index % s.H * D),
          k(index / s.H * T * stride + C + index % s.H / (s.H / s.K) * D),
          v(k + s.K * D),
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
    for (int64_t t = 0; t < h.T; t++) convert(array_of(rows + t * h.D, h.D), array_of(from + t * h.stride, h.D));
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
    const Matrix q(qkv + h.q, h.stride), keys_t(gather<floatX>(qkv + h.k, h, scratch[0]), h.D, true);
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

// The query heads that read one key head add to its gradients in turn.
void group_backward(floatX* dqkv, const floatX* dy, const AttentionActivations& a, const AttentionShape& s,
                    int64_t group) {
    const floatX* qkv = a.qkv.data;
    const int64_t T = s.T, D = s.D, stride = s.qkv_width(), heads = s.H / s.K;
    const Head lead(a, s, group * heads);
    thread_local Scratch scratch[4];
    const floatX *k = gather<floatX>(qkv + lead.k, lead, scratch[0]),
                 *v = gather<floatX>(qkv + lead.v, lead, scratch[1]);
    float *dq = scratch[2].get(kBand * D + 2 * T * (D + kBand)), *dk = dq + kBand * D, *dv = dk + T * D;
    float *scores = dv + T * D, *dp = scores + kBand * T;
    floatX *p = scratch[3].get<floatX>(2 * kBand * T), *ds = p + kBand * T;
    // The last band goes first, and overwrites dk and dv for its keys. The other bands add to them.
    const int64_t last = (T - 1) / kBand * kBand;
    for (float* sums : {dk, dv}) std::fill_n(sums, lead.first_key(last) * D, 0.F);
    for (int64_t turn = 0, bands = last / kBand + 1; turn < heads * bands; turn++) {
        const Head h(a, s, group * heads + turn / bands);
        const int64_t first = last - turn % bands * kBand;
        const int64_t rows = std::min(kBand, T - first), key = h.first_key(first), keys = first + rows - key;
        const Matrix q(qkv + h.q + first * stride, stride), dout(dy + h.y + first * h.C, h.C);
        gemm(scores, keys, {q, {k + key * D, D, true}, rows, keys, D});
        gemm(dp, keys, {dout, {v + key * D, D, true}, rows, keys, D});
        for (int64_t t = first, at = 0; t < first + rows; t++, at += keys)
            softmax_backward_row(p + at, ds + at, scores + at, dp + at, h.scale, h.lse(t), h.visible(t, key), keys);
        gemm(dq, D, {{ds, keys}, {k + key * D, D}, rows, D, keys});
        gemm(dk + key * D, D, {{ds, keys, true}, q, keys, D, rows, turn > 0});
        gemm(dv + key * D, D, {{p, keys, true}, dout, keys, D, rows, turn > 0});
        scatter(dqkv + h.q + first * stride, stride, dq, rows, D);
    }
    scatter(dqkv + lead.k, stride, dk, T, D);
    scatter(dqkv + lead.v, stride, dv, T, D);
}

// One new token is too little work for a library's packing to pay.
LLMC_VECTORIZED void head_from_cache(floatX* y, const floatX* q, In<2> cached, const Head& h, int64_t past) {
    const int64_t stride = cached.shape[1];
    const floatX *keys = cached.data + h.k % h.stride - h.C, *values = keys + stride / 2;
    thread_local Scratch scratch;
    float *out = scratch.get(h.D + round_up(past + 1, kChunk)), *p = out + h.D;
    for (int64_t t = 0; t <= past; t++) {
        const floatX* k = keys + t * stride;
        // The weights have pushed these rows out of the cache, and they lie too far apart for the CPU to fetch ahead.
        const floatX* later = keys + std::min(t + 8, past) * stride;
        for (int64_t d = 0; d < h.D; d += 64 / int64_t{sizeof(floatX)}) {
            __builtin_prefetch(later + d);
            __builtin_prefetch(values + t * stride + d);
        }
        p[t] = sum_of(h.D, [&](int64_t d) { return load(q[d]) * load(k[d]); });
    }
    softmax_row(p, h.scale, {0, past + 1}, past + 1);
    std::fill_n(out, h.D, 0.F);
    for (int64_t t = 0; t <= past; t++) {
        const floatX* v = values + t * stride;
        for (int64_t d = 0; d < h.D; d++) out[d] += p[t] * load(v[d]);
    }
    store_row(y + h.y, out, h.D);
}

}  // namespace

void Ops::attention(const AttentionActivations& a) {
    const auto s = AttentionShape::of(a);
    const auto cached = [&](int64_t b) {
        return Out<2>{a.cache.slice(b, 1).data, {a.cache.shape[1], a.cache.shape[2]}};
    };
    for (int64_t n = 0; a.cache.data && n < s.B * s.T; n++) {
        const Out<2> row = cached(n / s.T).slice(a.positions ? a.positions[n] : n % s.T, 1);
        std::copy_n(a.qkv.slice(n, 1).data + s.H * s.D, row.size(), row.data);
    }
    parallel_for(s.B * s.H, [&](int64_t index) {
        const Head h(a, s, index);
        if (!a.positions) return head_forward(a.y.data, a.qkv.data, h);
        head_from_cache(a.y.data, a.qkv.data + h.q, cached(index / s.H), h, a.positions[index / s.H]);
    });
}

void Ops::attention_backward(Out<2> dqkv, In<2> dy, const AttentionActivations& a, Out<2> /*spare*/) {
    const auto s = AttentionShape::of(a);
    parallel_for(s.B * s.K, [&](int64_t group) { group_backward(dqkv.data, dy.data, a, s, group); });
}

}  // namespace llmc
