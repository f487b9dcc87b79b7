// The norm and the rotation of query and key heads. A head stays in FP32 from one to the other.
#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

constexpr int64_t kWidestHead = 128;

// `sign` is -1 for the way back.
LLMC_INLINE void rotate(float* head, const HeadTransform& t, int64_t n, float sign) {
    if (!t.rotations.data) return;
    const int64_t half = t.shape.D / 2;
    const float* angles = t.rotations.data + (t.positions ? t.positions[n] : n % t.shape.T) * t.shape.D;
    for (int64_t i = 0; i < half; i++) {
        const float a = head[i], b = head[i + half], cos = angles[2 * i], sin = sign * angles[2 * i + 1];
        head[i] = a * cos - b * sin;
        head[i + half] = b * cos + a * sin;
    }
}

LLMC_INLINE float inverse_rms(const floatX* x, const HeadTransform& t) {
    return 1 /
           sqrtf(sum_of(t.shape.D, [&](int64_t d) { return load(x[d]) * load(x[d]); }) / float(t.shape.D) + t.epsilon);
}

LLMC_VECTORIZED void transform_row(floatX* y, const floatX* x, const HeadTransform& t, int64_t n) {
    const int64_t D = t.shape.D;
    for (int64_t h = 0; h < t.shape.H + t.shape.K; h++, x += D, y += D) {
        float head[kWidestHead];
        for (int64_t d = 0; d < D; d++) head[d] = load(x[d]);
        if (const floatX* gain = h < t.shape.H ? t.q_gain.data : t.k_gain.data) {
            const float rstd = inverse_rms(x, t);
            for (int64_t d = 0; d < D; d++) head[d] *= rstd * load(gain[d]);
        }
        rotate(head, t, n, 1);
        for (int64_t d = 0; d < D; d++) store(y[d], head[d]);
    }
    if (y != x) std::copy_n(x, t.shape.K * D, y);
}

// `sums` has the partial sums of the query gain's gradient, and then of the key gain's.
LLMC_VECTORIZED void transform_row_backward(floatX* grad, float* sums, const floatX* row, const HeadTransform& t,
                                            int64_t n) {
    const int64_t D = t.shape.D;
    for (int64_t h = 0; h < t.shape.H + t.shape.K; h++, grad += D) {
        float head[kWidestHead];
        for (int64_t d = 0; d < D; d++) head[d] = load(grad[d]);
        rotate(head, t, n, -1);
        if (sums) {
            const floatX *x = row + h * D, *gain = h < t.shape.H ? t.q_gain.data : t.k_gain.data;
            float* dgain = h < t.shape.H ? sums : sums + D;
            const float rstd = inverse_rms(x, t);
            const auto normal = [&](int64_t d) { return load(x[d]) * rstd; };
            for (int64_t d = 0; d < D; d++) dgain[d] += head[d] * normal(d);
            for (int64_t d = 0; d < D; d++) head[d] *= load(gain[d]);
            const float stretch = sum_of(D, [&](int64_t d) { return head[d] * normal(d); }) / float(D);
            for (int64_t d = 0; d < D; d++) head[d] = (head[d] - normal(d) * stretch) * rstd;
        }
        for (int64_t d = 0; d < D; d++) store(grad[d], head[d]);
    }
}

}  // namespace

void Ops::transform_heads(Out<2> y, In<2> qkv, const HeadTransform& transform) {
    for_each_row(y.shape[0], y.shape[1],
                 [&](int64_t n) { transform_row(y.slice(n, 1).data, qkv.slice(n, 1).data, transform, n); });
}

void Ops::transform_heads_backward(Out<2> d, const Grad<1>& dq_gain, const Grad<1>& dk_gain, In<2> qkv,
                                   const HeadTransform& transform) {
    const auto row = [&](float* sums, int64_t n) {
        transform_row_backward(d.slice(n, 1).data, sums, qkv.slice(n, 1).data, transform, n);
    };
    if (transform.q_gain.data) return add_over_rows({dq_gain, dk_gain}, {d.shape[0], transform.shape.D}, row);
    for_each_row(d.shape[0], d.shape[1], [&](int64_t n) { row(nullptr, n); });
}

}  // namespace llmc
