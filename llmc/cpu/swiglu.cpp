#include "llmc/cpu/kernel.h"

namespace llmc {
namespace {

LLMC_VECTORIZED void swiglu_row(floatX* __restrict y, const floatX* gate, const floatX* up, int64_t F) {
    for (int64_t i = 0; i < F; i++) store(y[i], swiglu(load(gate[i]), load(up[i]), Sigmoid()));
}

LLMC_VECTORIZED void swiglu_backward_row(floatX* __restrict gates, floatX* __restrict ups, const floatX* dy,
                                         int64_t F) {
    for (int64_t i = 0; i < F; i++) {
        float gate = load(gates[i]), up = load(ups[i]);
        swiglu_backward(gate, up, load(dy[i]), Sigmoid());
        store(gates[i], gate);
        store(ups[i], up);
    }
}

}  // namespace

void Ops::swiglu(OperandOut y, In<2> gate_up) {
    const int64_t F = y.shape[1];
    for_each_row(y.shape[0], F, [&](int64_t n) {
        const floatX* gate = gate_up.data + n * 2 * F;
        swiglu_row(y.data + n * F, gate, gate + F, F);
    });
}

void Ops::swiglu_backward(Out<2> gate_up, In<2> dy) {
    const int64_t F = dy.shape[1];
    for_each_row(dy.shape[0], F, [&](int64_t n) {
        floatX* gate = gate_up.data + n * 2 * F;
        swiglu_backward_row(gate, gate + F, dy.data + n * F, F);
    });
}

}  // namespace llmc
