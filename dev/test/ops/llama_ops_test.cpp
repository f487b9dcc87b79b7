// The ops that GPT-2 does not use, and its ops without their biases, against the FP64 reference.
#include <numeric>

#include "dev/test/ops/harness.h"
#include "llmc/model/pass.h"

namespace llmc {
namespace {

using namespace reference;

// The gradient of dy . f(x), by central differences.
template <class Function>
Values differences(Values x, const Values& dy, Function f) {
    constexpr double kStep = 1e-6;
    Values gradient;
    for (double& value : x) {
        const double kept = value;
        const auto at = [&](double moved) {
            value = moved;
            return std::inner_product(dy.begin(), dy.end(), f(x).data(), 0.0);
        };
        gradient.push_back((at(kept + kStep) - at(kept - kStep)) / (2 * kStep));
        value = kept;
    }
    return gradient;
}

TEST_F(OpTest, RmsNormWithItsOwnEpsilonAndNoBiases) {
    for (const auto& [N, C] : {std::pair<int64_t, int64_t>{1, 8}, {37, 72}, {3, 8200}}) {
        const NormWeights w{random({C}), {}, 0.5F, false};
        const NormActivations a{nans({N, C}), nans({N, C}), nans<float>({N, 2})};
        ops->add_layernorm(a, random({N, C}, 1, 2), random({N, C}), w);
        EXPECT_TRUE(close(get(a.y), layernorm(get(a.x), get(w.gain), Values(C), 0.5, false).y, kRounding, 2e-5));

        const auto dy = random({N, C}), dx = random({N, C});
        const auto dgain = random_grad({C}, false);
        const NormBackward want = layernorm_backward(get(dy), get(a.x), get(w.gain), 0.5, false);
        const Values want_dx = add(get(dx), want.dx), want_dgain = after_adding(dgain, want.dgain);
        ops->branch_layernorm_backward(dx, {}, {dgain, {}}, dy, a, w);
        EXPECT_TRUE(close(get(dx), want_dx, kRounding, 2e-5));
        EXPECT_TRUE(close(get(dgain), want_dgain, 1e-5, 1e-6 * double(N + 8)));
    }
}

TEST_F(OpTest, SwiGluForwardAndBackward) {
    for (const auto& [N, width] : {std::pair<int64_t, int64_t>{1, 8}, {7, 40}}) {
        const int64_t F = width;
        const auto gate_up = random({N, 2 * F}, 3), y = nans({N, F}), dy = random({N, F});
        const auto forward = [&](const Values& x) { return reference::swiglu(x, F); };
        ops->swiglu(y, gate_up);
        EXPECT_TRUE(close(get(y), forward(get(gate_up)), kRounding, 1e-6));
        const Values want = differences(get(gate_up), get(dy), forward);
        ops->swiglu_backward(gate_up, dy);
        EXPECT_TRUE(close(get(gate_up), want, kRounding, 1e-5));
    }
}

TEST_F(OpTest, GeluBackwardOnItsOwn) {
    const auto x = random({9, 40}, 2), d = random({9, 40});
    const auto dbias = random_grad({40}, true);
    const Values want = gelu_backward(get(d), get(x));
    ops->gelu_backward(d, dbias, x);
    EXPECT_TRUE(close(get(d), want, kRounding, 1e-5));
    EXPECT_TRUE(close(get(dbias), column_sums(get(d), 40), 2e-6, 1e-5));
}

struct HeadsTest : OpTest {
    void check(const AttentionShape& s, bool normalizes, bool rotates, const std::vector<int32_t>& positions = {}) {
        SCOPED_TRACE(fmt::format("D {}, norm {}, rotation {}", s.D, normalizes, rotates));
        const int64_t N = s.B * s.T, D = s.D, heads = s.H + 2 * s.K;
        std::vector<float> frequencies(D / 2);
        for (int64_t i = 0; i < D / 2; i++) frequencies[i] = 1 / float(1 << i % 8);  // so that the angles are exact
        HeadTransform transform{s, positions.empty() ? nullptr : put(positions, {N}).data};
        if (rotates) transform.rotations = put(rotation_table(frequencies, 100), {100, D});
        const auto gains = random({2, D});
        if (normalizes) transform.q_gain = {gains.data, {D}}, transform.k_gain = {gains.data + D, {D}};
        transform.epsilon = 0.25F;
        const auto forward = [&](Values qkv, const Values& gain) {
            for (int64_t i = 0; i < N * heads; i++) {
                if (i % heads >= s.H + s.K) continue;
                Values head(&qkv[i * D], &qkv[i * D] + D), angles(frequencies.begin(), frequencies.end());
                const double* own = &gain[i % heads < s.H ? 0 : D];
                if (normalizes) head = layernorm(head, {own, own + D}, Values(D), 0.25, false).y;
                for (double& angle : angles)
                    angle *= !rotates ? 0 : positions.empty() ? double(i / heads % s.T) : positions[i / heads];
                std::copy_n(rotate(head, angles).data(), D, &qkv[i * D]);
            }
            return qkv;
        };
        const auto qkv = random({N, heads * D}), y = normalizes ? nans({N, heads * D}) : qkv,
                   d = random({N, heads * D});
        const Values x = get(qkv), dy = get(d), gain = get(gains);
        ops->transform_heads(y, qkv, transform);
        EXPECT_TRUE(close(get(y), forward(x, gain), kRounding, 1e-5));

        const auto dq = normalizes ? random_grad({D}, true) : Grad<1>{},
                   dk = normalizes ? random_grad({D}, true) : Grad<1>{};
        ops->transform_heads_backward(d, dq, dk, qkv, transform);
        EXPECT_TRUE(close(get(d), differences(x, dy, [&](const Values& moved) { return forward(moved, gain); }),
                          kRounding, 1e-5));
        if (!normalizes) return;
        const Values want = differences(gain, dy, [&](const Values& moved) { return forward(x, moved); });
        EXPECT_TRUE(close(get(dq), {want.begin(), want.begin() + D}, 1e-5, 1e-5));
        EXPECT_TRUE(close(get(dk), {want.begin() + D, want.end()}, 1e-5, 1e-5));
    }
};

TEST_F(HeadsTest, NormAndRotationTogetherAndApart) {
    check({2, 3, 2, 8, 1}, true, true);
    check({1, 3, 3, 24, 1}, false, true, {0, 99, 1});
    check({1, 2, 2, 24, 2}, true, false);
    check({1, 1, 1, 128, 1}, true, true, {7});
}

TEST_F(OpTest, EmbeddingWithoutPositionsSkipsNegativeTokens) {
    const auto wte = random({5, 8}), x = nans({3, 8}), dx = random({3, 8});
    ops->embed(x, put<int32_t>({4, 0, 4}, {1, 3}), wte, {});
    EXPECT_TRUE(close(get(x.slice(2, 1)), get(wte.slice(4, 1)), 0, 0));
    const auto dwte = rounded<float>(Values(40), {5, 8});
    const int32_t tokens[] = {4, -1, 4};
    ops->embed_backward(as_grad(dwte), {}, dx, {tokens, {1, 3}});
    EXPECT_TRUE(close(get(dwte.slice(0, 4)), Values(32), 0, 0));
    EXPECT_TRUE(close(get(dwte.slice(4, 1)), add(get(dx.slice(0, 1)), get(dx.slice(2, 1))), 2e-6, 0));
}

}  // namespace
}  // namespace llmc
