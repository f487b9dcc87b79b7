// Times each op of a training step beside its roofline: the time that its arithmetic takes at the device's peak, or
// its memory traffic at the device's bandwidth, whichever is longer. It takes the trainer's -e, -b, -t, -ge and --tune.
// `bench_kernels attention` times only attention, on text and on packed records, with the kernel that --attention
// names.
#include <algorithm>
#include <deque>

#include "dev/test/story.h"
#include "llmc/model/documents.h"
#include "llmc/train/mfu.h"

namespace llmc {
namespace {

struct Case {
    std::string name;
    double flops, bytes;
    int64_t calls;  // in a micro-batch
    std::function<void()> run;
};

class Bench {
public:
    Bench(ModelShape model, const Options& options)
        : model_(std::move(model)),
          B_(options.batch.value_or(kDefaultBatch)),
          T_(std::min(options.seq_len.value_or(kDefaultSeqLen), model_.context)),
          N_(B_ * T_),
          ops_(device_, ops_config(options)) {}

    void report_attention() {
        say("{} with {}; {}, B {}, T {}\n", device_.name(), ops_.describe(), model_.descriptor(), B_, T_);
        AttentionActivations a = attention_activations();
        const Out<2> dy = random(N_, model_.channels), dqkv = random(N_, 3 * model_.channels);
        for (const char* rows : {"text", "records"}) {
            const double forward = seconds([&] { ops_.attention(a); });
            const double backward = seconds([&] { ops_.attention_backward(dqkv, dy, a, {}); });
            say("{}: forward {:.4g} ms, backward {:.4g} ms\n", rows, 1e3 * forward, 1e3 * backward);
            a.documents = records();
        }
    }

    void report_step(Tune tune) {
        add_products();
        add_norms_and_attention();
        add_ends();
        if (tune == Tune::On) {
            ops_.tune([&] {
                for (const Case& c : cases_) c.run();
            });
        }
        std::vector<double> times;
        double best_flops = 0, total = 0, total_roofline = 0;
        for (const Case& c : cases_) {
            times.push_back(seconds(c.run));
            best_flops = std::max(best_flops, c.flops / times.back());
            total += times.back() * double(c.calls);
        }
        const double best_bytes = bandwidth();
        const std::optional<double> rated = peak_flops(device_.name(), kPrecision);
        const double peak = rated.value_or(best_flops);
        say("{} with {}; {}, B {}, T {}\n{:.4g} TFLOP/s ({}), {:.4g} GB/s (a streaming read)\n\n", device_.name(),
            ops_.describe(), model_.descriptor(), B_, T_, peak / 1e12, rated ? "rated" : "the best product here",
            best_bytes / 1e9);
        say("{:<28} {:>10} {:>12} {:>8} {:>8} {:>6} {:>8}\n", "op", "ms", "roofline ms", "bound", "reached", "calls",
            "of all");
        for (size_t i = 0; i < cases_.size(); i++) {
            const Case& c = cases_[i];
            const double by_flops = c.flops / peak, by_bytes = c.bytes / best_bytes,
                         roofline = std::max(by_flops, by_bytes);
            total_roofline += roofline * double(c.calls);
            say("{:<28} {:10.3f} {:12.3f} {:>8} {:7.0f}% {:6} {:7.1f}%\n", c.name, 1e3 * times[i], 1e3 * roofline,
                by_flops > by_bytes ? "compute" : "memory", 100 * roofline / times[i], c.calls,
                100 * times[i] * double(c.calls) / total);
        }
        say("{:<28} {:10.3f} {:12.3f}\n", "a step of one micro-batch", 1e3 * total, 1e3 * total_roofline);
    }

private:
    OpsConfig ops_config(const Options& options) const {
        OpsConfig config{{B_, T_, model_.heads, model_.channels / model_.heads}};
        config.allow_tf32 = options.tf32;
        config.allow_cudnn = options.attention == AttentionKind::Auto;
        config.gelu_fusion = int(options.gelu_fusion);
        return config;
    }

    // Random, because products of zeros draw less power and so run faster than real ones.
    template <class T = floatX, class... Extents>
    Tensor<T, sizeof...(Extents)> random(Extents... extents) {
        const auto tensor =
            Arena(buffers_.emplace_back(device_, Arena().take<T>(extents...).bytes(), "the benchmark").data())
                .template take<T>(extents...);
        std::vector<float> normals(1 << 20);
        fill_normal({normals.data(), {int64_t(normals.size())}}, rng_, 0.05F);
        std::vector<T> values(normals.size());
        std::transform(normals.begin(), normals.end(), values.begin(), [](float x) { return round_to<T>(x); });
        for (int64_t done = 0; done < tensor.size(); done += int64_t(values.size())) {
            device_.upload(tensor.data + done, values.data(),
                           std::min(tensor.size() - done, int64_t(values.size())) * sizeof(T));
        }
        return tensor;
    }

    template <class... Extents>
    Grad<sizeof...(Extents)> grad(Extents... extents) {
        return {reinterpret_cast<std::byte*>(random<float>(extents...).data), DType::FP32, {extents...}, {}};
    }

    template <class T>
    Array flat(int64_t count) {
        return {reinterpret_cast<std::byte*>(random<T>(count).data), kDTypeOf<T>, count};
    }

    // Of `columns` values in each of the N rows.
    double row_bytes(int64_t columns) const { return double(N_ * columns * size_of(kPrecision)); }

    void add_product(const std::string& name, int64_t N, int64_t I, int64_t O, int64_t calls) {
        const Out<2> x = random(N, I), y = random(N, O), dx = random(N, I), w = random(O, I),
                     pre = name == "down" ? random(N, I) : y;
        const LinearWeights layer{w, name == "head" ? Out<1>() : random(O)};
        const Grad<2> dw = grad(O, I);
        const double flops = 2 * double(N) * double(I * O), bytes = double((N * (I + O) + I * O) * size_of(kPrecision));
        if (name == "up") {
            cases_.push_back({"up and GELU", flops, bytes + row_bytes(O), calls,
                              [=, out = random(N, O)] { ops_.linear_gelu(out, pre, x, layer); }});
        } else {
            cases_.push_back({name, flops, bytes, calls, [=] { ops_.linear(y, x, layer); }});
        }
        const double backward_bytes = 2 * bytes + 6 * double(I * O);
        if (name == "down") {
            cases_.push_back({"down and GELU backward", 2 * flops, backward_bytes + row_bytes(I), calls,
                              [=, dbias = grad(I)] { ops_.gelu_linear_backward(dx, dbias, dw, y, x, pre, w); }});
        } else {
            cases_.push_back(
                {name + " backward", 2 * flops, backward_bytes, calls, [=] { ops_.linear_backward(dx, dw, y, x, w); }});
        }
    }

    void add_products() {
        const int64_t C = model_.channels;
        add_product("qkv", N_, C, 3 * C, model_.layers);
        add_product("proj", N_, C, C, model_.layers);
        add_product("up", N_, C, 4 * C, model_.layers);
        add_product("down", N_, 4 * C, C, model_.layers);
        add_product("head", head_rows_, C, round_up(model_.padded_vocabulary, 8), ceil_div(N_, head_rows_));
    }

    AttentionActivations attention_activations() {
        return {random(N_, 3 * model_.channels), random(N_, model_.channels), random<float>(B_, model_.heads, T_)};
    }

    // About eight to a row.
    Documents records() {
        Batch batch(B_, T_);
        for (int64_t n = 0; n < N_; n++) {
            batch.positions[n] = n % T_ == 0 || rng_.next() % T_ < 7 ? 0 : batch.positions[n - 1] + 1;
        }
        const Span<float> table = random<float>(kDocumentTableWords * N_);
        return upload_documents(device_, {reinterpret_cast<int32_t*>(table.data), table.shape}, batch);
    }

    void add_norms_and_attention() {
        const int64_t C = model_.channels, L = model_.layers;
        const NormActivations norm{random(N_, C), random(N_, C), random<float>(N_, 2)};
        const NormWeights w{random(C), random(C)};
        const NormGradients dw{grad(C), grad(C)};
        const Out<2> x = random(N_, C), dx = random(N_, C);
        cases_.push_back(
            {"add and LayerNorm", 0, row_bytes(4 * C), 2 * L + 1, [=] { ops_.add_layernorm(norm, x, dx, w); }});
        cases_.push_back({"LayerNorm backward", 0, row_bytes(4 * C), 2 * L + 1,
                          [=, dbias = grad(C)] { ops_.branch_layernorm_backward(dx, dbias, dw, x, norm, w); }});

        const AttentionActivations a = attention_activations();
        const double flops = 2 * double(N_) * double(T_ * C);  // two products, of which the mask leaves half
        cases_.push_back({"attention", flops, row_bytes(4 * C), L, [=] { ops_.attention(a); }});
        cases_.push_back({"attention backward", 2.5 * flops, row_bytes(8 * C), L,
                          [=, dqkv = random(N_, 3 * C), dbias = grad(3 * C)] {
                              ops_.attention_backward(dqkv, x, a, {});
                              ops_.add_bias_gradient(dbias, dqkv);
                          }});
    }

    void add_ends() {
        const int64_t C = model_.channels, rows = head_rows_, Vp = round_up(model_.padded_vocabulary, 8);
        for (int64_t i = 0; i < N_; i++) tokens_.push_back(int32_t(rng_.next() % model_.vocabulary));
        const Tensor<int32_t, 2> tokens{reinterpret_cast<int32_t*>(random<float>(N_).data), {B_, T_}};
        device_.upload(tokens.data, tokens_.data(), tokens.bytes());
        const Out<2> x = random(N_, C), logits = random(rows, Vp);
        cases_.push_back({"embedding", 0, row_bytes(2 * C), 1,
                          [=, wte = random(Vp, C), wpe = random(T_, C)] { ops_.embed(x, tokens, wte, wpe); }});
        cases_.push_back({"embedding backward", 0, row_bytes(C) + 8 * double(std::min(N_, Vp) * C), 1,
                          [=, dwte = grad(Vp, C), dwpe = grad(T_, C)] {
                              ops_.embed_backward(dwte, dwpe, x, {tokens_.data(), {B_, T_}});
                          }});
        cases_.push_back(
            {"loss", 0, 2 * double(logits.bytes()), ceil_div(N_, head_rows_), [=, losses = random<float>(rows)] {
                 ops_.cross_entropy_with_gradient(losses, logits, {tokens.data, {rows}}, model_.vocabulary, 1);
             }});

        // A layer's worth of parameters at a time, so that any model fits.
        const int64_t count = 12 * C * C;
        const OptimizerArrays arrays{flat<floatX>(count), kPrecision == DType::BF16 ? flat<float>(count) : Array(),
                                     flat<float>(count), flat<float>(count), flat<float>(count)};
        device_.zero(arrays.v.data, arrays.v.bytes());
        cases_.push_back({"AdamW", 0, double(count * (kPrecision == DType::BF16 ? 30 : 28)),
                          model_.layers + ceil_div(Vp * C, count), [=] {
                              ops_.adamw(arrays, {{0, count, 0, true}}, {1e-4F, 0.1F, 1, 0.9F, 0.95F, 1e-8F, 1, 1, {}});
                          }});
    }

    // Larger than any cache.
    double bandwidth() {
        const Array values = flat<float>(kGiB / 4);
        const Span<double> total{reinterpret_cast<double*>(flat<float>(2).data), {1}};
        return double(values.bytes()) / seconds([&] { ops_.add_sum_of_squares(total, values); });
    }

    // Doubles the number of calls until they take a tenth of a second.
    double seconds(const std::function<void()>& run) {
        run();
        for (int64_t calls = 1;; calls *= 2) {
            device_.synchronize();
            const double start = now();
            for (int64_t i = 0; i < calls; i++) run();
            device_.synchronize();
            if (now() - start >= 0.1) return (now() - start) / double(calls);
        }
    }

    ModelShape model_;
    int64_t B_, T_, N_, head_rows_ = Head::logits_shape(model_, N_)[0];
    Device device_;
    Ops ops_;
    Mt19937 rng_{1};
    std::vector<int32_t> tokens_;
    std::deque<DeviceBuffer> buffers_;
    std::vector<Case> cases_;
};

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    using namespace llmc;
    const bool attention = argc > 1 && argv[1] == std::string("attention");
    if (attention) std::swap(argv[0], argv[1]), argc--, argv++;
    return run_with_flags(argc, argv, kGPT2, [&](const CommandLine& line) {
        Bench bench(parse_descriptor(line.options.model.value_or("d12"), kGPT2.sizes), line.options);
        attention ? bench.report_attention() : bench.report_step(line.options.tune);
    });
}
