#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

// A thread takes one pack of the gate, and the one F further on.
__global__ void swiglu_kernel(floatX* y, const floatX* gate_up, int64_t count, int64_t F) {
    const int64_t index = thread_in_grid() * kPack;
    if (index >= count) return;
    const floatX* gates = gate_up + index / F * F + index;
    const Packed<floatX> gate = fetch(gates), up = fetch(gates + F);
    Pack values = unpack(gate);
    for (int i = 0; i < kPack; i++) values[i] = swiglu(values[i], unpack(up)[i], FastSigmoid());
    store(y + index, values);
}

__global__ void swiglu_backward_kernel(floatX* gate_up, const floatX* dy, int64_t count, int64_t F) {
    const int64_t index = thread_in_grid() * kPack;
    if (index >= count) return;
    floatX* gates = gate_up + index / F * F + index;
    const Packed<floatX> fetched[] = {fetch(gates), fetch(gates + F), fetch(dy + index)};
    Pack gate = unpack(fetched[0]), up = unpack(fetched[1]);
    for (int i = 0; i < kPack; i++) swiglu_backward(gate[i], up[i], unpack(fetched[2])[i], FastSigmoid());
    store(gates, gate);
    store(gates + F, up);
}

}  // namespace

void Ops::swiglu(OperandOut y, In<2> gate_up) {
    launch(state_->stream, swiglu_kernel, grid_for(y.size() / kPack), y.data, gate_up.data, y.size(), y.shape[1]);
    if (y.amax) state_->fp8.write_input(y, {}, false);
}

void Ops::swiglu_backward(Out<2> gate_up, In<2> dy) {
    launch(state_->stream, swiglu_backward_kernel, grid_for(dy.size() / kPack), gate_up.data, dy.data, dy.size(),
           dy.shape[1]);
}

}  // namespace llmc
