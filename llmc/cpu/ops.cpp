// The CPU back end's set-up, and its one call into OpenBLAS.
#include <cblas.h>

#include "llmc/base/error.h"
#include "llmc/cpu/gemm.h"

namespace llmc {

int64_t Ops::workspace_bytes(const OpsConfig& config) { return config.muon_elements * size_of(kPrecision); }

Ops::Ops(Device& device, const OpsConfig& config)
    : state_(new State{DeviceBuffer(device, workspace_bytes(config), "Muon's workspace"), config.exact_gelu}) {
    // Each of our threads calls OpenBLAS on a tile of its own, so the library must not start more.
    if (openblas_get_parallel() == OPENBLAS_THREAD) openblas_set_num_threads(1);
    if (config.trains && kPrecision == DType::FP32 && onednn_is_fast())
        notice("this CPU has BF16 instructions, and trains faster with them: make train_gpt2bf16");
}

Ops::~Ops() = default;

std::string Ops::describe() {
    if (kPrecision == DType::BF16 && onednn_is_fast()) return "oneDNN in BF16";
    const std::string library =
        widest_simd() == Simd::Portable
            ? fmt::format("OpenBLAS ({} kernels)", openblas_get_corename())
            : fmt::format("our own {} products", widest_simd() == Simd::Avx2 ? "AVX2" : "AVX-512");
    return library + (kPrecision == DType::BF16 ? " on BF16 widened to FP32" : "");
}

bool Ops::tunes() { return false; }
KernelChoices Ops::tune(const std::function<void()>& /*rehearse*/) { return {}; }
void Ops::use(const KernelChoices& /*choices*/) {}
void Ops::replay(Out<2> /*result*/, const std::function<void()>& work) { work(); }

void openblas_gemm(float* c, int64_t c_stride, const Gemm& g) {
    const auto op = [](const Matrix& factor) { return factor.transposed ? CblasTrans : CblasNoTrans; };
    const auto data = [](const Matrix& factor) { return reinterpret_cast<const float*>(factor.values.data); };
    cblas_sgemm(CblasRowMajor, op(g.a), op(g.b), int(g.m), int(g.n), int(g.k), 1, data(g.a), int(g.a.stride), data(g.b),
                int(g.b.stride), g.adds ? 1 : 0, c, int(c_stride));
}

}  // namespace llmc
