// The CPU back end's set-up, and its one call into OpenBLAS.
#include <cblas.h>

#include <cstring>

#include "llmc/base/error.h"
#include "llmc/cpu/gemm.h"
#include "llmc/random/normal.h"

namespace llmc {

int64_t Ops::workspace_bytes(const OpsConfig& config) { return config.muon_elements * size_of(kPrecision); }

Ops::Ops(Device& device, const OpsConfig& config)
    : state_(new State{DeviceBuffer(device, workspace_bytes(config), "Muon's workspace"), config.exact_gelu}) {
    // Each of our threads calls OpenBLAS on a tile of its own, so the library must not start more.
    if (openblas_get_parallel() == OPENBLAS_THREAD) openblas_set_num_threads(1);
    if (!onednn_is_fast(DType::FP32) && strcmp(openblas_get_corename(), "Prescott") == 0 &&
        widest_simd() != Simd::Portable) {
        notice("this OpenBLAS does not know this processor and uses its slowest kernels; set OPENBLAS_CORETYPE={}",
               widest_simd() == Simd::Avx512 ? "SkylakeX" : "Haswell");
    }
    if (config.trains && kPrecision == DType::FP32 && onednn_is_fast(DType::BF16))
        notice("this CPU has BF16 instructions, and trains faster with them: make train_gpt2bf16");
}

Ops::~Ops() = default;

std::string Ops::describe() {
    if (kPrecision == DType::BF16 && onednn_is_fast(DType::BF16)) return "oneDNN in BF16";
    const std::string library =
        onednn_is_fast(DType::FP32) ? "oneDNN" : fmt::format("OpenBLAS ({} kernels)", openblas_get_corename());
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
