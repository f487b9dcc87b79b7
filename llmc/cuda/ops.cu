// The CUDA back end's set-up: the size of its workspace, and its libraries.
#include <algorithm>

#include "llmc/cuda/attention_own.cuh"

namespace llmc {
namespace {

constexpr int64_t kPartialSumBytes = 32 * kMiB;
constexpr int64_t kMuonTableBytes = 8 * kMiB;  // ranges and partial norms, for a batch of the most layers

bool wants_cudnn(const OpsConfig& config) { return kPrecision == DType::BF16 && config.allow_cudnn; }

int64_t cudnn_bytes(const OpsConfig& config) {
    return wants_cudnn(config) ? CudnnAttention::workspace_allowance(cudnn_pass(config.attention, config.trains)) : 0;
}

struct ExactSigmoid {
    LLMC_HOST_DEVICE float operator()(float x) const { return 1 / (1 + expf(-x)); }
};

// cuBLASLt's epilogues compute GELU in its tanh form, whatever llmc/formulas.h says.
bool activation_is_gelu() {
    const auto gelu = [](double x) {
        return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * x * (1 + 0.044715 * x * x)));
    };
    const auto agree = [](double got, double want) { return std::abs(got - want) <= 1e-5 * (1 + std::abs(want)); };
    for (int i = -1000; i <= 1000; i++) {
        const double x = float(std::sinh(i / 80.0)), slope = (gelu(x + 1e-4) - gelu(x - 1e-4)) / 2e-4;  // to 1e5
        if (!agree(activation(float(x), ExactSigmoid()), gelu(x))) return false;
        if (!agree(activation_slope(float(x), ExactSigmoid()), slope)) return false;
    }
    return true;
}

template <class Work>
auto in_background(Device& device, std::launch when, Work work) {
    return std::async(when, [&device, work] {
        bind_thread(device);
        return work();
    });
}

int64_t scratch_bytes(const OpsConfig& config) {
    const AttentionShape& s = config.attention;
    const int64_t token_groups = (3 * s.B * s.T + 1) * int64_t{sizeof(int32_t)};
    const int64_t attention_rows = own_attention_scratch_bytes(s);
    const int64_t cudnn = cudnn_uses_spare(config) ? 0 : cudnn_bytes(config);
    const int64_t product = config.grad_dtype == DType::BF16 ? config.largest_matrix * size_of(DType::BF16) : 0;
    const int64_t backward_products = config.trains ? round_up(product, kMiB) + kBlasWorkspaceBytes : 0;
    const int64_t muon = config.muon_elements * size_of(kPrecision) + kMuonTableBytes;
    return round_up(std::max({kPartialSumBytes, token_groups, attention_rows, cudnn, backward_products, muon,
                              config.largest_adapter * int64_t{sizeof(float)}}),
                    Arena::kAlignment);
}

}  // namespace

bool cudnn_uses_spare(const OpsConfig& config) { return cudnn_bytes(config) <= config.spare_bytes; }

Ops::State::State(Device& device, const OpsConfig& config)
    : device(device),
      config(config),
      stream(compute_stream(device)),
      multiprocessors(properties(device).multiProcessorCount),
      blas_memory(device, kBlasWorkspaceBytes, "cuBLASLt's workspace"),
      scratch_memory(device, scratch_bytes(config), "the kernels' workspace"),
      tuner(device, blas_memory),
      fp8(device, config) {
    if (config.exact_gelu) {
        this->config.gelu_fusion = 0;  // cuBLASLt's epilogues have the tanh form only
    } else if (config.gelu_fusion != 0 && !activation_is_gelu()) {
        notice("the activation in llmc/formulas.h is not cuBLASLt's GELU, so it runs as a kernel of its own (-ge 0)");
        this->config.gelu_fusion = 0;
    }
    const bool tf32 = config.allow_tf32 && kPrecision == DType::FP32 && properties(device).major >= 8;
    loading_blas = in_background(device, std::launch::async,
                                 [this, tf32] { return std::make_unique<Blas>(main_blas_stream(), tuner, tf32); });
    if (!wants_cudnn(config)) return;
    // Without training, the shapes are not known yet, and a short prompt never needs cuDNN.
    loading_cudnn = in_background(device, config.trains ? std::launch::async : std::launch::deferred, [this] {
        auto cudnn = CudnnAttention::start(stream, properties(this->device).major);
        if (!this->config.trains) return cudnn;
        try {
            for (const bool backward : {false, true}) {
                cudnn->plan(cudnn_pass(this->config.attention, backward), cudnn_workspace_bytes(backward));
            }
        } catch (const CudnnRefusal&) {  // uses_cudnn meets it again, and reports it
        }
        return cudnn;
    });
}

int64_t Ops::State::cudnn_workspace_bytes(bool backward) const {
    return backward && cudnn_uses_spare(config) ? config.spare_bytes : scratch_memory.bytes();
}

int64_t Ops::State::stripes(In<2> values) const {
    constexpr int64_t kFewestRows = 8;  // below that, the partial sums outweigh the input
    const auto [rows, width] = values.shape;
    return partial_rows(std::min(multiprocessors * kThreadsPerMultiprocessor / (width / kPack), rows / kFewestRows),
                        width);
}

int64_t Ops::State::partial_rows(int64_t wanted, int64_t width) const {
    return std::clamp<int64_t>(wanted, 1, kPartialSumBytes / (width * int64_t{sizeof(float)}));
}

int64_t Ops::workspace_bytes(const OpsConfig& config) {
    return kBlasWorkspaceBytes + scratch_bytes(config) + int64_t{sizeof(CudnnAttention::DocumentTable)} +
           kRowFactorBytes + Fp8Operands::workspace_bytes(config);
}

Ops::Ops(Device& device, const OpsConfig& config) : state_(std::make_unique<State>(device, config)) {}

Ops::~Ops() { cudaStreamSynchronize(state_->stream); }

bool Ops::tunes() { return true; }
KernelChoices Ops::tune(const std::function<void()>& rehearse) { return state_->tuner.tune(rehearse); }
void Ops::use(const KernelChoices& choices) { state_->tuner.use(choices); }

std::string Ops::describe() {
    State& s = *state_;
    if (!uses_cudnn(s, cudnn_pass(s.config.attention, false))) {
        return s.blas().describe() + ", own attention" +
               (uses_flash_attention(s.config.attention) ? " on tensor cores" : "");
    }
    const bool both = !s.config.trains || uses_cudnn(s, cudnn_pass(s.config.attention, true));
    return s.blas().describe() + ", " + s.cudnn().describe() +
           (both ? " attention" : " forward and own backward attention");
}

}  // namespace llmc
