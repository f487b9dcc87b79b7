// Ops::replay, as a CUDA graph. A generated token is about ten small kernels a layer, and launching them one by one
// takes the host longer than the device takes to run them.
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

using Recording = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// Nothing runs meanwhile. Other threads, such as the checkpoint writer, may go on using the device.
Recording capture(cudaStream_t stream, const std::function<void()>& work) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "record a graph");
    std::exception_ptr failure;
    try {
        work();
    } catch (const Error&) {
        failure = std::current_exception();  // the stream must leave capture first
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &graph);
    const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph);
    if (failure) std::rethrow_exception(failure);
    check(status, "record a graph");
    cudaGraphExec_t recording = nullptr;
    check(cudaGraphInstantiate(&recording, graph, 0), "prepare a graph");
    return Recording(recording);
}

void launch_graph(cudaStream_t stream, const Recording& recording) {
    check(cudaGraphLaunch(recording.get(), stream), "launch a graph");
}

// Null unless the graph gives the same bits as the kernels launched one by one.
Recording record(Ops::State& s, Out<2> result, const std::function<void()>& work) {
    work();  // the libraries plan and load their kernels, which they may not do during a capture
    try {
        Recording recording = capture(s.stream, work);
        const auto run = [&](int recorded) { recorded ? launch_graph(s.stream, recording) : work(); };
        if (s.tuner.compare({2, run, {as_array(result)}, nullptr, 0}, 1) != Tuner::Verdict::Different) return recording;
        fail("its result differs");
    } catch (const Error& error) {
        cudaGetLastError();
        notice("tokens are generated without a CUDA graph, which is slower: {}", error.what());
        return nullptr;
    }
}

}  // namespace

void Ops::replay(Out<2> result, const std::function<void()>& work) {
    const auto [entry, is_new] = state_->recordings.try_emplace({result.data, result.shape[0]});
    if (is_new) entry->second = record(*state_, result, work);
    entry->second ? launch_graph(state_->stream, entry->second) : work();
}

}  // namespace llmc
