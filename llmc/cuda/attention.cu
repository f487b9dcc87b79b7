// Chooses between cuDNN's attention and ours, for each shape and pass. Both keep the same y and lse, so ours can take
// over at any point.
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

// A plan takes about a second to build, and our kernel does so few tokens in microseconds.
constexpr int64_t kFewestTokensToPlanFor = 64;

// cuDNN rounds the probabilities to BF16, and in the backward pass terms that then partly cancel.
constexpr double kForwardTolerance = 0x1p-5, kBackwardTolerance = 0x1p-3;

// cuDNN plans for a number of documents and a bound on their length, and its workspace grows with the square of that
// bound. Powers of two keep the plans few.
CudnnAttention::Pass pass_of(const AttentionActivations& a, bool backward) {
    const auto shape = AttentionShape::of(a);
    if (!a.documents) return cudnn_pass(shape, backward);
    int64_t bound = 128, count = 4;
    while (bound < a.documents.longest) bound *= 2;
    bound = std::min(bound, shape.T);
    while (count < CudnnAttention::kMostDocuments && count * bound < 4 * shape.B * shape.T) count *= 2;
    return {count, bound, shape.H, shape.D, backward, true, shape.K};
}

// Fills the table with `entries` documents, from document `first` on.
__global__ void document_table_kernel(CudnnAttention::DocumentTable* table, Documents documents, int64_t first,
                                      int64_t entries, int64_t H, int64_t K, int64_t D) {
    const int64_t i = thread_in_grid();
    if (i > entries) return;
    const auto start_of = [&](int64_t document) {
        return documents.starts[document < documents.count ? document : documents.count];
    };
    const int32_t start = start_of(first + i);
    table->in_qkv[i] = start * (H + 2 * K) * D;
    table->in_y[i] = start * H * D;
    table->in_lse[i] = start * H;
    table->lengths[i] = start_of(first + i + 1) - start;
}

void run_cudnn(Ops::State& s, const CudnnAttention::Pass& pass, const Documents& documents,
               CudnnAttention::Tensors tensors, void* workspace) {
    if (!pass.packed) return s.cudnn().run(pass, tensors, workspace);
    tensors.documents = reinterpret_cast<CudnnAttention::DocumentTable*>(s.document_table.data());
    const int64_t each = s.cudnn().plan(pass, s.cudnn_workspace_bytes(pass.backward));
    for (int64_t first = 0; first < documents.count; first += each) {
        launch(s.stream, document_table_kernel, grid_for(each + 1), tensors.documents, documents, first, each, pass.H,
               pass.K, pass.D);
        s.cudnn().run(pass, tensors, workspace);
    }
}

// Each reason is given once, because evaluation meets many shapes.
void give_up_cudnn(Ops::State& s, const CudnnAttention::Pass& pass, const std::string& reason) {
    s.cudnn_serves[pass] = false;
    if (!s.cudnn_refusals.insert(reason).second) return;
    if (pass.backward) return notice("attention's backward pass takes our own, slower kernel: {:.300}", reason);
    if (pass.packed) return notice("using our own, slower attention kernel for packed records: {:.300}", reason);
    notice("using our own, slower attention kernel for B {}, T {}, {} heads of {}: {:.300}", pass.B, pass.T, pass.H,
           pass.D, reason);
}

// `candidates` are our kernel and cuDNN's. The first time, both run on the real operands, and are compared.
void run_attention(Ops::State& s, const CudnnAttention::Pass& pass, const Candidates& candidates) {
    if (!uses_cudnn(s, pass)) return candidates.run(0);
    const std::string key = fmt::format("cuDNN {}{} {}x{}x{}x{}", pass.packed ? "packed " : "",
                                        pass.backward ? "backward" : "forward", pass.B, pass.T, pass.H, pass.D);
    try {
        if (s.tuner.trusts(key, candidates)) return candidates.run(1);
        const std::string reason =
            "cuDNN's result on this GPU differs from ours, or from run to run, so attention will "
            "not use tensor cores; install another cuDNN, and check the GPU with make test-gpu";
        if (is_quiet()) print_message("notice", reason);  // another rank's GPU may be the only faulty one
        throw CudnnRefusal(reason);
    } catch (const CudnnRefusal& refusal) {
        give_up_cudnn(s, pass, refusal.what());
    }
    candidates.run(0);
}

}  // namespace

bool uses_cudnn(Ops::State& s, const CudnnAttention::Pass& pass) {
    const bool planned_ahead =
        s.config.trains && AttentionShape{pass.B, pass.T, pass.H, pass.D, pass.K} == s.config.attention;
    if (!s.loading_cudnn.valid() || (!planned_ahead && pass.B * pass.T < kFewestTokensToPlanFor)) return false;
    if (pass.backward && !uses_cudnn(s, {pass.B, pass.T, pass.H, pass.D, false, pass.packed, pass.K})) return false;
    try {
        if (s.cudnn_serves.emplace(pass, true).second) s.cudnn().plan(pass, s.cudnn_workspace_bytes(pass.backward));
    } catch (const std::exception& refusal) {
        give_up_cudnn(s, pass, refusal.what());
    }
    return s.cudnn_serves[pass];
}

void Ops::attention(const AttentionActivations& a) {
    State& s = *state_;
    if (a.positions) return cached_attention(s, a);
    if (a.cache.data) cache_prompt(s, a);
    const auto shape = AttentionShape::of(a);
    const CudnnAttention::Pass pass = pass_of(a, false);
    const auto run = [&](int on_cudnn) {
        if (!on_cudnn) return own_attention(s, a, shape);
        run_cudnn(s, pass, a.documents, {a.qkv.data, a.y.data, a.lse.data}, s.scratch<void>());
    };
    run_attention(s, pass, {2, run, {as_array(a.y), as_array(a.lse)}, nullptr, kForwardTolerance});
    if (a.y.amax) s.fp8.write_input(a.y, {}, false);
}

void Ops::attention_backward(Out<2> dqkv, In<2> dy, const AttentionActivations& a, Out<2> spare) {
    State& s = *state_;
    const auto shape = AttentionShape::of(a);
    const CudnnAttention::Pass pass = pass_of(a, true);
    const auto run = [&](int on_cudnn) {
        if (!on_cudnn) return own_attention_backward(s, dqkv, dy, a, shape);
        run_cudnn(s, pass, a.documents, {a.qkv.data, a.y.data, a.lse.data, dqkv.data, dy.data},
                  cudnn_uses_spare(s.config) ? spare.data : s.scratch<void>());
    };
    run_attention(s, pass, {2, run, {as_array(dqkv)}, nullptr, kBackwardTolerance});
}

}  // namespace llmc
