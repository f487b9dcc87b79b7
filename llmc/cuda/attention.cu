// Chooses the attention kernel for each shape and pass: cuDNN's, else our flash kernel, else our plain one. All keep
// the same y and lse, so one can take over from another at any point.
#include "llmc/cuda/attention_own.cuh"

namespace llmc {
namespace {

// The plain kernel does so few tokens in microseconds. Another needs a check first, and cuDNN a second to plan.
constexpr int64_t kFewestTokensToPlanFor = 64;

// Tensor cores take the probabilities rounded to BF16, and in the backward pass terms that then partly cancel.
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
    if (!s.attention_notices.insert(reason).second) return;
    if (pass.backward) return notice("attention's backward pass takes our own, slower kernel: {:.300}", reason);
    if (pass.packed) return notice("using our own, slower attention kernel for packed records: {:.300}", reason);
    notice("using our own, slower attention kernel for B {}, T {}, {} heads of {}: {:.300}", pass.B, pass.T, pass.H,
           pass.D, reason);
}

// One pass of each kernel, on the same operands.
struct Kernels {
    std::function<void()> plain, flash, cudnn;
    std::array<Array, 2> results;
};

// The first time for each key, the kernel runs beside the plain one on the real operands, and they are compared.
bool run_if_trusted(Ops::State& s, const std::string& key, const std::function<void()>& kernel, const Kernels& kernels,
                    bool backward) {
    const auto run = [&](int index) { (index == 0 ? kernels.plain : kernel)(); };
    if (!s.tuner.trusts(key, {2, run, kernels.results, nullptr, backward ? kBackwardTolerance : kForwardTolerance}))
        return false;
    kernel();
    return true;
}

std::string pass_name(const CudnnAttention::Pass& pass) {
    return std::string(pass.packed ? "packed " : "") + (pass.backward ? "backward" : "forward");
}

bool run_on_cudnn(Ops::State& s, const CudnnAttention::Pass& pass, const Kernels& kernels) {
    if (!uses_cudnn(s, pass)) return false;
    const std::string key = fmt::format("cuDNN {} {}x{}x{}x{}", pass_name(pass), pass.B, pass.T, pass.H, pass.D);
    try {
        if (run_if_trusted(s, key, kernels.cudnn, kernels, pass.backward)) return true;
        const std::string reason =
            "cuDNN's result on this GPU differs from ours, or from run to run; install another cuDNN, and check the "
            "GPU with make test-gpu";
        if (is_quiet()) print_message("notice", reason);  // another rank's GPU may be the only faulty one
        throw CudnnRefusal(reason);
    } catch (const CudnnRefusal& refusal) {
        give_up_cudnn(s, pass, refusal.what());
    }
    return false;
}

// Prompts come in every length, so one comparison serves all lengths up to the same power of two.
bool run_flash(Ops::State& s, const CudnnAttention::Pass& pass, const AttentionShape& shape, const Kernels& kernels) {
    if (!uses_flash_attention(shape)) return false;
    int64_t bound = 1;
    while (bound < shape.T) bound *= 2;
    const std::string key = fmt::format("flash {} {}x{}/{}x{}", pass_name(pass), bound, shape.H, shape.K, shape.D);
    if (run_if_trusted(s, key, kernels.flash, kernels, pass.backward)) return true;
    const std::string reason =
        "attention on this GPU's tensor cores differs from our own plain kernel's, or from run to run, so that much "
        "slower kernel is used; check the GPU with make test-gpu";
    if (s.attention_notices.insert(reason).second) print_message("notice", reason);  // on any rank
    return false;
}

void run_attention(Ops::State& s, const CudnnAttention::Pass& pass, const AttentionShape& shape,
                   const Kernels& kernels) {
    if (!run_on_cudnn(s, pass, kernels) && !run_flash(s, pass, shape, kernels)) kernels.plain();
}

}  // namespace

bool uses_flash_attention(const AttentionShape& shape) {
    return has_flash_attention(shape.D) && shape.B * shape.T >= kFewestTokensToPlanFor;
}

bool uses_cudnn(Ops::State& s, const CudnnAttention::Pass& pass) {
    const bool planned_ahead =
        s.config.trains && AttentionShape{pass.B, pass.T, pass.H, pass.D, pass.K} == s.config.attention;
    if (!s.loading_cudnn.valid() || (!planned_ahead && pass.B * pass.T < kFewestTokensToPlanFor)) return false;
    if (pass.backward && !uses_cudnn(s, {pass.B, pass.T, pass.H, pass.D, false, pass.packed, pass.K})) return false;
    try {
        if (s.cudnn_serves.emplace(pass, true).second) s.cudnn().plan(pass, s.cudnn_workspace_bytes(pass.backward));
    } catch (const std::exception& refusal) {
        // On most cards cuDNN never takes packed records, and there is nothing for the user to mend.
        if (pass.packed && has_flash_attention(pass.D)) return s.cudnn_serves[pass] = false;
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
    const auto plain = [&] { plain_attention(s, a, shape); };
    const auto flash = [&] { flash_attention(s, a, shape); };
    const auto cudnn = [&] { run_cudnn(s, pass, a.documents, {a.qkv.data, a.y.data, a.lse.data}, s.scratch<void>()); };
    run_attention(s, pass, shape, {plain, flash, cudnn, {as_array(a.y), as_array(a.lse)}});
    if (a.y.amax) s.fp8.write_input(a.y, {}, false);
}

void Ops::attention_backward(Out<2> dqkv, In<2> dy, const AttentionActivations& a, Out<2> spare) {
    State& s = *state_;
    const auto shape = AttentionShape::of(a);
    const CudnnAttention::Pass pass = pass_of(a, true);
    const auto plain = [&] { plain_attention_backward(s, dqkv, dy, a, shape); };
    const auto flash = [&] { flash_attention_backward(s, dqkv, dy, a, shape); };
    const auto cudnn = [&] {
        run_cudnn(s, pass, a.documents, {a.qkv.data, a.y.data, a.lse.data, dqkv.data, dy.data},
                  cudnn_uses_spare(s.config) ? spare.data : s.scratch<void>());
    };
    run_attention(s, pass, shape, {plain, flash, cudnn, {as_array(dqkv)}});
}

}  // namespace llmc
