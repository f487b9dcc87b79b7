// Causal attention, one head in each task. Scores exist for one band of queries at a time, so memory is linear in T.
// A band reads the keys from the start of its first query's document on.
#include "llmc/base/convert.h"
#include "llmc/cpu/gemm.h"

namespace llmc {
namespace {

constexpr int64_t kBand = 64, kEnoughGroups = 16;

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

// Turns the `visible` scores into probabilities and the rest into 0. Returns the log of the denominator.
LLMC_VECTORIZED float softmax_row(float* scores, float scale, Range visible, int64_t width) {
    std::fill(scores, scores + visible.begin, -INFINITY);
    std::fill(scores + visible.end, scores + width, -INFINITY);
    const float largest = max_of(scores, width);
    for (int64_t j = 0; j < width; j++) scores[j] = exp_approx((scores[j] - largest) * scale);
    const float sum = sum_of(width, [&](int64_t j) { return scores[j]; }), inverse = 1 / sum;
    for (int64_t j = 0; j < width; j++) scores[j] *= inverse;
    return largest * scale + logf(sum);
}

// From the scores and the probabilities' gradients `dp`, makes the probabilities `p` and the scores' gradients `ds`,
// which may take their places. All have a row for each key, and kBand columns for the `queries` from `first` on.
LLMC_VECTORIZED void softmax_backward(floatX* p, floatX* ds, float* scores, const float* dp, const Head& h,
                                      int64_t first, int64_t queries) {
    const int64_t key = h.first_key(first), keys = first + queries - key;
    const float scale = h.scale;
    float lse[kBand], mean[kBand] = {};
    int32_t begin[kBand], end[kBand];
    for (int64_t i = 0; i < queries; i++) {
        const Range visible = h.visible(first + i, key);
        lse[i] = h.lse(first + i), begin[i] = int32_t(visible.begin), end[i] = int32_t(visible.end);
    }
    for (int32_t j = 0; j < keys; j++) {
#pragma omp simd
        for (int64_t i = 0; i < queries; i++) {
            const int64_t at = j * kBand + i;
            const uint32_t seen = -uint32_t((begin[i] <= j) & (j < end[i]));
            scores[at] = bit_cast<float>(bit_cast<uint32_t>(exp_approx(scores[at] * scale - lse[i])) & seen);
            mean[i] += scores[at] * dp[at];
        }
    }
    for (int64_t row = 0; row < keys * kBand; row += kBand) {
#pragma omp simd
        for (int64_t i = 0; i < queries; i++) {
            store(ds[row + i], scores[row + i] * (dp[row + i] - mean[i]) * scale);
            store(p[row + i], scores[row + i]);
        }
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

// Makes the gradients of `heads` query heads from `first_head` on, which read one key head. `dk` is room for what they
// add to that head's gradients: T rows for the keys, and then T for the values.
void heads_backward(floatX* dqkv, float* dk, const floatX* dy, const AttentionActivations& a, const AttentionShape& s,
                    int64_t first_head, int64_t heads) {
    const floatX* qkv = a.qkv.data;
    const int64_t T = s.T, D = s.D, stride = s.qkv_width();
    const Head lead(a, s, first_head);
    thread_local Scratch scratch[4];
    const floatX *k = gather<floatX>(qkv + lead.k, lead, scratch[0]),
                 *v = gather<floatX>(qkv + lead.v, lead, scratch[1]);
    float *dq = scratch[2].get(kBand * (D + 2 * T)), *dv = dk + T * D;
    float *scores = dq + kBand * D, *dp = scores + kBand * T;
    floatX *p = kPrecision == DType::FP32 ? reinterpret_cast<floatX*>(scores) : scratch[3].get<floatX>(2 * kBand * T),
           *ds = p + kBand * T;
    // The last band goes first, and overwrites dk and dv for its keys. The other bands add to them.
    const int64_t last = (T - 1) / kBand * kBand;
    for (float* sums : {dk, dv}) std::fill_n(sums, lead.first_key(last) * D, 0.F);
    for (int64_t turn = 0, bands = last / kBand + 1; turn < heads * bands; turn++) {
        const Head h(a, s, first_head + turn / bands);
        const int64_t first = last - turn % bands * kBand;
        const int64_t rows = std::min(kBand, T - first), key = h.first_key(first), keys = first + rows - key;
        // A product packs its second factor. With a row of scores for each key, that is mostly the band, which is
        // small.
        const floatX *q = qkv + h.q + first * stride, *dout = dy + h.y + first * h.C;
        gemm(scores, kBand, {{k + key * D, D}, {q, stride, true}, keys, rows, D});
        gemm(dp, kBand, {{v + key * D, D}, {dout, h.C, true}, keys, rows, D});
        softmax_backward(p, ds, scores, dp, h, first, rows);
        gemm(dq, D, {{ds, kBand, true}, {k + key * D, D}, rows, D, keys});
        gemm(dk + key * D, D, {{ds, kBand}, {q, stride}, keys, D, rows, turn > 0});
        gemm(dv + key * D, D, {{p, kBand}, {dout, h.C}, keys, D, rows, turn > 0});
        scatter(dqkv + h.q + first * stride, stride, dq, rows, D);
    }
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
    const int64_t groups = s.B * s.K, heads = s.H / s.K, size = s.T * s.D;
    const auto store_sums = [&](int64_t group, const float* sums) {
        const Head lead(a, s, group * heads);
        scatter(dqkv.data + lead.k, lead.stride, sums, s.T, s.D);
        scatter(dqkv.data + lead.v, lead.stride, sums + size, s.T, s.D);
    };
    if (heads == 1 || groups >= kEnoughGroups) {
        return parallel_for(groups, [&](int64_t group) {
            thread_local Scratch scratch;
            float* sums = scratch.get(2 * size);
            heads_backward(dqkv.data, sums, dy.data, a, s, group * heads, heads);
            store_sums(group, sums);
        });
    }

    // So few groups would leave threads idle. Each query head is a task, and their sums are added afterwards.
    thread_local Scratch scratch;
    float* parts = scratch.get(groups * heads * 2 * size);
    parallel_for(groups * heads,
                 [&](int64_t head) { heads_backward(dqkv.data, parts + head * 2 * size, dy.data, a, s, head, 1); });
    parallel_for(groups, [&](int64_t group) {
        float* sums = parts + group * heads * 2 * size;
        for (int64_t h = 1; h < heads; h++) add_array(sums, array_of(sums + h * 2 * size, 2 * size));
        store_sums(group, sums);
    });
}

}  // namespace llmc
