#include "llmc/model/network.h"

#include "llmc/base/checksum.h"
#include "llmc/formulas.h"
#include "llmc/model/tape.h"

namespace llmc {

DType build_precision() { return kPrecision; }

int64_t activation_bytes(Network& network, const RunShape& shape, bool drops, const Adapters* adapters) {
    const ParameterLayout& layout = network.layout();
    const auto bytes_of = [&](Pass& pass, int64_t rows, int64_t logit_rows) {
        const Out<2> logits{nullptr, Head::logits_shape(layout.shape(), logit_rows)};
        return pass.tape().memory.bytes_for(rows) + round_up(logits.bytes(), Arena::kAlignment);
    };
    const int64_t N = shape.B * shape.T;
    MicroBatch micro;
    micro.dropout = Dropout::of(drops ? 0.5 : 0, {}, 0);
    int64_t most = 0;
    for (const bool masked : {false, true}) {
        Batch batch(1, 128);  // enough for a mask to skip rows
        batch.masked = masked;
        Pass scoring({layout, adapters}, batch);
        network.forward(scoring).losses();
        most = std::max(most, bytes_of(scoring, N, N));
        if (!shape.trains) continue;
        Pass training({layout, adapters}, batch, Training{shape.recompute, shape.fp8 != Fp8::Off, micro});
        network.backward(training, network.forward(training).backward(1));
        training.finish();
        most = std::max(most, bytes_of(training, N, N));
    }
    if (shape.window == 0) return most;
    Arena arena;
    const Batch batch(1, 1);
    Pass generating({layout, adapters}, batch,
                    Generating{{arena, layout.shape(), kPrecision, shape.sequences, shape.window}, 0});
    network.forward(generating).predict();
    return std::max(most,
                    arena.used() + bytes_of(generating, std::max(shape.window, shape.sequences), shape.sequences));
}

uint32_t fingerprint(Network& network) {
    const ParameterLayout& layout = network.layout();
    const Batch batch(1, 1);
    Pass pass({layout}, batch);
    network.forward(pass);
    const Tape& t = pass.tape();
    std::string text = layout.table_text();
    for (const Value& y : t.values) {
        if (y.op != Op::Statistics)
            text += fmt::format("{} {} {} {:g}\n", t.describe(y), y.width, y.input ? y.input->index : -1, y.epsilon);
    }
    const auto uses = [&](Op op) {
        return std::any_of(t.values.begin(), t.values.end(), [&](const Value& y) { return y.op == op; });
    };
    const auto sigmoid = [](float x) { return 1 / (1 + expf(-x)); };
    for (const float x : {-4.F, -1.5F, -0.25F, 0.75F, 2.F, 30.F}) {
        if (uses(Op::Gelu)) text += fmt::format("{:.4f}\n", activation(x, sigmoid));
        if (uses(Op::SwiGlu)) text += fmt::format("{:.3f}\n", swiglu(x, 2, sigmoid));
    }
    for (const float frequency : network.frequencies) text += fmt::format("{:.3g}\n", frequency);
    return uint32_t(Checksum().add(text.data(), int64_t(text.size())).value());
}

}  // namespace llmc
