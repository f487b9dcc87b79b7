// The norm and the rotation of query and key heads. Sixteen lanes share a head, which covers the widest. Each holds
// four neighbours of its first half and their four partners in the second, so a rotation stays within a thread.
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

constexpr int kHeadLanes = 16, kQuad = kPack / 2;

template <class T>
struct alignas(kQuad * sizeof(T)) Quad {
    T at[kQuad];
};

// One lane's place in a head of size D.
struct HeadLane {
    int first, half;

    __device__ __forceinline__ explicit HeadLane(int64_t D)
        : first(thread_in_block() % kHeadLanes * kQuad), half(int(D) / 2) {}
    __device__ __forceinline__ bool has_values() const { return first < half; }

    __device__ __forceinline__ Pack read(const floatX* head, bool exists = true) const {
        Pack values{};
        if (!exists || !has_values()) return values;
        const auto a = *reinterpret_cast<const Quad<floatX>*>(head + first),
                   b = *reinterpret_cast<const Quad<floatX>*>(head + half + first);
        for (int i = 0; i < kQuad; i++) values[i] = to_float(a.at[i]), values[kQuad + i] = to_float(b.at[i]);
        return values;
    }

    template <class T>
    __device__ __forceinline__ void write(T* head, const Pack& values) const {
        if (!has_values()) return;
        Quad<T> a, b;
        for (int i = 0; i < kQuad; i++) a.at[i] = round_to<T>(values[i]), b.at[i] = round_to<T>(values[kQuad + i]);
        *reinterpret_cast<Quad<T>*>(head + first) = a;
        *reinterpret_cast<Quad<T>*>(head + half + first) = b;
    }

    // `sign` is -1 for the way back.
    __device__ __forceinline__ void rotate(Pack& values, const HeadTransform& t, int64_t n, float sign) const {
        if (!t.rotations.data || !has_values()) return;
        const Pack angles =
            load(t.rotations.data + (t.positions ? t.positions[n] : n % t.shape.T) * t.shape.D + 2 * first);
        for (int i = 0; i < kQuad; i++) {
            const float a = values[i], b = values[kQuad + i], cos = angles[2 * i], sin = sign * angles[2 * i + 1];
            values[i] = a * cos - b * sin;
            values[kQuad + i] = b * cos + a * sin;
        }
    }

    // Over the head. The whole warp must call it.
    __device__ __forceinline__ float mean_product(const Pack& a, const Pack& b) const {
        float sum = 0;
        for (int i = 0; i < kPack; i++) sum += a[i] * b[i];
        return warp_reduce<Sum, kHeadLanes>(sum) / float(2 * half);
    }
};

// `heads` includes the value heads if they are to be copied.
__global__ void transform_heads_kernel(floatX* y, const floatX* qkv, HeadTransform t, int64_t heads) {
    const HeadLane lane(t.shape.D);
    const int64_t n = thread_in_grid() / kHeadLanes / heads, h = thread_in_grid() / kHeadLanes % heads;
    const int64_t at = n * t.shape.qkv_width() + h * t.shape.D;
    const bool exists = n < t.shape.B * t.shape.T, transforms = exists && h < t.shape.H + t.shape.K;
    Pack values = lane.read(qkv + (exists ? at : 0), exists);
    if (t.q_gain.data) {
        const float rstd = rsqrtf(lane.mean_product(values, values) + t.epsilon);
        const Pack gain = lane.read(h < t.shape.H ? t.q_gain.data : t.k_gain.data);
        for (int i = 0; i < kPack; i++) values[i] *= transforms ? rstd * gain[i] : 1;
    }
    if (transforms) lane.rotate(values, t, n, 1);
    if (exists) lane.write(y + at, values);
}

// Sixteen lanes keep one head over the rows that lie `stripes` apart, and leave one row of its gain's partial sums.
// Those of the query heads come first.
__global__ void transform_heads_backward_kernel(floatX* d, float* partials, const floatX* qkv, HeadTransform t,
                                                int64_t stripes) {
    const HeadLane lane(t.shape.D);
    const int64_t heads = t.shape.H + t.shape.K, N = t.shape.B * t.shape.T;
    const int64_t stripe = thread_in_grid() / kHeadLanes / heads, h = thread_in_grid() / kHeadLanes % heads;
    const Pack gain = lane.read(h < t.shape.H ? t.q_gain.data : t.k_gain.data, t.q_gain.data != nullptr);
    Pack dgain{};
    for (int64_t first = 0; first < N; first += stripes) {
        const bool exists = stripe < stripes && first + stripe < N;
        const int64_t at = exists ? (first + stripe) * t.shape.qkv_width() + h * t.shape.D : 0;
        Pack grad = lane.read(d + at, exists);
        if (exists) lane.rotate(grad, t, first + stripe, -1);
        if (t.q_gain.data) {
            Pack normal = lane.read(qkv + at, exists);
            const float rstd = rsqrtf(lane.mean_product(normal, normal) + t.epsilon);
            for (int i = 0; i < kPack; i++) {
                normal[i] *= rstd;
                dgain[i] += grad[i] * normal[i];
                grad[i] *= gain[i];
            }
            const float stretch = lane.mean_product(grad, normal);
            for (int i = 0; i < kPack; i++) grad[i] = (grad[i] - normal[i] * stretch) * rstd;
        }
        if (exists) lane.write(d + at, grad);
    }
    if (t.q_gain.data && stripe < stripes) lane.write(partials + (h * stripes + stripe) * t.shape.D, dgain);
}

}  // namespace

void Ops::transform_heads(Out<2> y, In<2> qkv, const HeadTransform& transform) {
    const int64_t heads = transform.shape.H + (y.data == qkv.data ? 1 : 2) * transform.shape.K;
    launch(state_->stream, transform_heads_kernel, grid_for(y.shape[0] * heads * kHeadLanes), y.data, qkv.data,
           transform, heads);
}

void Ops::transform_heads_backward(Out<2> d, const Grad<1>& dq_gain, const Grad<1>& dk_gain, In<2> qkv,
                                   const HeadTransform& transform) {
    State& s = *state_;
    const auto [B, T, H, D, K] = transform.shape;
    const int64_t wanted = 2 * s.multiprocessors * kThreadsPerMultiprocessor / kHeadLanes / (H + K);
    const int64_t stripes = s.partial_rows(std::min(B * T, wanted), (H + K) * D);
    float* partials = s.scratch<float>();
    launch(s.stream, transform_heads_backward_kernel, grid_for(stripes * (H + K) * kHeadLanes), d.data, partials,
           qkv.data, transform, stripes);
    add_partial_rows(s, {dq_gain}, partials, H * stripes);
    add_partial_rows(s, {dk_gain}, partials + H * stripes * D, K * stripes);
}

}  // namespace llmc
