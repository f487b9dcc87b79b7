#include "dev/test/reference.h"

#include <algorithm>
#include <cmath>
#include <complex>

namespace reference {
namespace {

int64_t length(const Values& values) { return int64_t(values.size()); }

double dot(const double* a, const double* b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

void add_scaled(double* sum, double factor, const double* row, int64_t count) {
    for (int64_t i = 0; i < count; i++) sum[i] += factor * row[i];
}

double log_sum_exp(const double* values, int64_t count) {
    const double largest = *std::max_element(values, values + count);
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += std::exp(values[i] - largest);
    return largest + std::log(sum);
}

double gelu_of(double x) { return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))); }

}  // namespace

Values add(Values a, const Values& b) {
    add_scaled(a.data(), 1, b.data(), length(a));
    return a;
}

Values transpose(const Values& a, int64_t columns) {
    Values result(a.size());
    for (int64_t i = 0; i < length(a); i++) result[i % columns * (length(a) / columns) + i / columns] = a[i];
    return result;
}

Values column_sums(const Values& a, int64_t columns) {
    Values sums(columns);
    for (int64_t i = 0; i < length(a); i++) sums[i % columns] += a[i];
    return sums;
}

Values linear(const Values& x, const Values& w, const Values& bias, int64_t I) {
    const int64_t N = length(x) / I, O = length(w) / I;
    Values y(N * O);
    for (int64_t i = 0; i < N * O; i++) y[i] = dot(&x[i / O * I], &w[i % O * I], I) + (bias.empty() ? 0 : bias[i % O]);
    return y;
}

Values gelu(Values x) {
    for (double& value : x) value = gelu_of(value);
    return x;
}

Values gelu_backward(Values dy, const Values& x) {
    constexpr double kStep = 1e-5;
    for (size_t i = 0; i < x.size(); i++) dy[i] *= (gelu_of(x[i] + kStep) - gelu_of(x[i] - kStep)) / (2 * kStep);
    return dy;
}

Normalized layernorm(const Values& x, const Values& gain, const Values& bias, double epsilon, bool centers) {
    const int64_t C = length(gain);
    Normalized result;
    for (int64_t row = 0; row < length(x); row += C) {
        double mean = 0, variance = 0;
        for (int64_t c = 0; c < C && centers; c++) mean += x[row + c] / double(C);
        for (int64_t c = 0; c < C; c++) variance += (x[row + c] - mean) * (x[row + c] - mean) / double(C);
        const double rstd = 1 / std::sqrt(variance + epsilon);
        for (int64_t c = 0; c < C; c++) result.y.push_back((x[row + c] - mean) * rstd * gain[c] + bias[c]);
        result.stats.insert(result.stats.end(), {mean, rstd});
    }
    return result;
}

NormBackward layernorm_backward(const Values& dy, const Values& x, const Values& gain, double epsilon, bool centers) {
    const int64_t C = length(gain);
    const Normalized plain = layernorm(x, Values(C, 1), Values(C, 0), epsilon, centers);
    NormBackward result{Values(x.size()), Values(C)};
    for (int64_t row = 0; row < length(x); row += C) {
        // d normal_j / d x_c = rstd ([j = c] - 1 / C - normal_j normal_c / C)
        const double* normal = &plain.y[row];
        double sum = 0, weighted = 0;
        for (int64_t j = 0; j < C; j++) {
            if (centers) sum += dy[row + j] * gain[j];
            weighted += dy[row + j] * gain[j] * normal[j];
            result.dgain[j] += dy[row + j] * normal[j];
        }
        for (int64_t c = 0; c < C; c++) {
            result.dx[row + c] =
                plain.stats[row / C * 2 + 1] * (dy[row + c] * gain[c] - (sum + weighted * normal[c]) / double(C));
        }
    }
    return result;
}

Attended attention(const Values& qkv, const Values& dy, int64_t T, int64_t H, int64_t D,
                   const std::vector<int32_t>& positions, int64_t key_heads) {
    const int64_t K = key_heads > 0 ? key_heads : H, C = H * D, width = C + 2 * K * D, N = length(qkv) / width;
    const double scale = 1 / std::sqrt(D);
    Attended result{Values(N * C), Values(N * H), Values(qkv.size())};
    for (int64_t i = 0; i < N * H; i++) {
        const int64_t n = i / H, h = i % H, t = positions.empty() ? n % T : positions[n], query = n * width + h * D,
                      out = n * C + h * D;
        const auto key = [&](int64_t j) { return (n - t + j) * width + C + h / (H / K) * D; };
        Values p(t + 1);
        for (int64_t j = 0; j <= t; j++) p[j] = scale * dot(&qkv[query], &qkv[key(j)], D);
        const double lse = result.lse[positions.empty() ? (n / T * H + h) * T + t : i] = log_sum_exp(p.data(), t + 1);
        for (int64_t j = 0; j <= t; j++)
            add_scaled(&result.y[out], p[j] = std::exp(p[j] - lse), &qkv[key(j) + K * D], D);
        for (int64_t j = 0; j <= t && !dy.empty(); j++) {
            const double dscore =
                scale * p[j] * (dot(&dy[out], &qkv[key(j) + K * D], D) - dot(&dy[out], &result.y[out], D));
            add_scaled(&result.dqkv[query], dscore, &qkv[key(j)], D);
            add_scaled(&result.dqkv[key(j)], dscore, &qkv[query], D);
            add_scaled(&result.dqkv[key(j) + K * D], p[j], &dy[out], D);
        }
    }
    return result;
}

Values swiglu(const Values& gate_up, int64_t F) {
    Values y(gate_up.size() / 2);
    for (int64_t i = 0; i < length(y); i++) {
        const double gate = gate_up[i / F * 2 * F + i % F], up = gate_up[i / F * 2 * F + F + i % F];
        y[i] = gate / (1 + std::exp(-gate)) * up;
    }
    return y;
}

Values rotate(Values head, const Values& angles) {
    for (size_t i = 0, half = angles.size(); i < half; i++) {
        const std::complex<double> turned = std::complex(head[i], head[half + i]) * std::polar(1.0, angles[i]);
        head[i] = turned.real();
        head[half + i] = turned.imag();
    }
    return head;
}

Values orthogonalize(Values x, int64_t columns) {
    const int64_t rows = int64_t(x.size()) / columns;
    const double norm = std::sqrt(linear(x, x, {}, rows * columns)[0]);
    for (double& value : x) value /= std::max(norm, 1e-7);
    for (int step = 0; step < 5; step++) {
        const Values gram = linear(x, x, {}, columns);
        const Values cubic = linear(gram, transpose(x, columns), {}, rows),
                     quintic = linear(gram, transpose(cubic, columns), {}, rows);
        for (size_t i = 0; i < x.size(); i++) x[i] = 3.4445 * x[i] - 4.7750 * cubic[i] + 2.0315 * quintic[i];
    }
    return x;
}

Values through_fp8(Values x, int fraction_bits) {
    const bool e4m3 = fraction_bits == 3;
    double peak = 0;
    for (const double value : x) peak = std::max(peak, std::abs(value));
    const double step = e4m3 ? 4 : 16, largest = e4m3 ? 448 : 57344;
    double factor = std::pow(step, 25);
    while (peak * factor > largest) factor /= step;
    for (double& value : x) {
        if (value == 0) continue;
        const double scaled = float(value) * factor;
        const double spacing = std::ldexp(1.0, std::max(std::ilogb(scaled), e4m3 ? -6 : -14) - fraction_bits);
        value = std::nearbyint(scaled / spacing) * spacing / factor;
    }
    return x;
}

Losses cross_entropy(const Values& logits, const std::vector<int32_t>& targets, int64_t V, double scale) {
    const size_t width = logits.size() / targets.size();
    Losses result{Values(targets.size()), Values(logits.size())};
    for (size_t n = 0; n < targets.size(); n++) {
        if (targets[n] < 0) continue;
        const double* row = &logits[n * width];
        const double lse = log_sum_exp(row, V);
        result.losses[n] = lse - row[targets[n]];
        for (int64_t i = 0; i < V; i++)
            result.dlogits[n * width + i] = scale * (std::exp(row[i] - lse) - double(i == targets[n]));
    }
    return result;
}

}  // namespace reference
