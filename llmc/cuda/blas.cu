#include "llmc/cuda/blas.cuh"

#include "llmc/ops.h"

namespace llmc {
namespace {

void check_blas(cublasStatus_t status, const char* doing) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    fail("cuBLASLt failed to %s: %s; check the GPU with nvidia-smi, and that it has memory to spare", doing,
         cublasLtGetStatusString(status));
}

cudaDataType_t cuda_type(DType dtype) { return dtype == DType::BF16 ? CUDA_R_16BF : CUDA_R_32F; }

// The heuristic assumes 256 bytes unless it is told less.
uint32_t common_alignment(const Gemm& g) {
    const uintptr_t bits =
        reinterpret_cast<uintptr_t>(g.a) | reinterpret_cast<uintptr_t>(g.b) | reinterpret_cast<uintptr_t>(g.d) | 256;
    return uint32_t(bits & -bits);
}

template <class T>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, T value) {
    check_blas(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof value), "describe a product");
}

template <class T>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    check_blas(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value), "set a preference");
}

void set_pointers(cublasLtMatmulDesc_t operation, const Gemm& g) {
    if (g.bias) set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.bias);
    if (g.aux) set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, g.aux);
}

cublasLtMatrixLayout_t make_layout(DType dtype, int64_t rows, int64_t columns, bool transposed) {
    if (transposed) std::swap(rows, columns);
    cublasLtMatrixLayout_t layout = nullptr;
    check_blas(cublasLtMatrixLayoutCreate(&layout, cuda_type(dtype), rows, columns, rows), "describe a matrix");
    return layout;
}

}  // namespace

Blas::Blas(cudaStream_t stream, void* workspace, size_t workspace_bytes, bool allow_tf32)
    : stream_(stream), workspace_(workspace), workspace_bytes_(workspace_bytes), tf32_(allow_tf32) {
    int major = 0;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0), "describe the GPU");
    tf32_ = tf32_ && kPrecision == DType::FP32 && major >= 8;
    cublasLtHandle_t handle = nullptr;
    check_blas(cublasLtCreate(&handle), "start");
    handle_.reset(handle);
}

Blas::Plan Blas::make_plan(const Gemm& g) const {
    Plan plan;
    cublasLtMatmulDesc_t operation = nullptr;
    check_blas(
        cublasLtMatmulDescCreate(&operation, tf32_ ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "describe a product");
    plan.operation.reset(operation);
    set(operation, CUBLASLT_MATMUL_DESC_TRANSA, g.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(operation, CUBLASLT_MATMUL_DESC_TRANSB, g.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, g.epilogue);
    if (g.aux) set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, g.m);
    set_pointers(operation, g);  // the heuristic looks at them
    plan.a.reset(make_layout(kPrecision, g.m, g.k, g.transpose_a));
    plan.b.reset(make_layout(kPrecision, g.k, g.n, g.transpose_b));
    plan.d.reset(make_layout(g.d_type, g.m, g.n, false));

    cublasLtMatmulPreference_t preference = nullptr;
    check_blas(cublasLtMatmulPreferenceCreate(&preference), "set a preference");
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
    set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes_});
    // The other split-K schemes keep partial sums in the output's type.
    set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
        set(preference, attribute, common_alignment(g));
    }
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation, plan.a.get(), plan.b.get(), plan.d.get(), plan.d.get(),
                                       preference, 1, &plan.choice, &plan.choices);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_blas(status, "choose a kernel");
    return plan;
}

bool Blas::try_run(const Gemm& g) {
    const std::array<int64_t, 9> key{g.transpose_a, g.transpose_b,      g.m, g.n, g.k, int64_t(g.d_type), g.accumulate,
                                     g.epilogue,    common_alignment(g)};
    auto found = plans_.find(key);
    if (found == plans_.end()) found = plans_.emplace(key, make_plan(g)).first;
    const Plan& plan = found->second;
    if (plan.choices == 0) return false;
    set_pointers(plan.operation.get(), g);
    const float alpha = 1, beta = g.accumulate ? 1 : 0;
    check_blas(
        cublasLtMatmul(handle_.get(), plan.operation.get(), &alpha, g.a, plan.a.get(), g.b, plan.b.get(), &beta, g.d,
                       plan.d.get(), g.d, plan.d.get(), &plan.choice.algo, workspace_, workspace_bytes_, stream_),
        "run a product");
    return true;
}

void Blas::run(const Gemm& g) {
    if (try_run(g)) return;
    fail(
        "cuBLASLt has no %s kernel for a product of %ld x %ld x %ld on this GPU; try another -b or -t, or a newer CUDA",
        name_of(kPrecision), g.m, g.n, g.k);
}

std::string Blas::describe() const {
    const size_t version = cublasLtGetVersion();
    return strprintf("cuBLASLt %zu.%zu%s", version / 10000, version / 100 % 100, tf32_ ? " with TF32" : "");
}

}  // namespace llmc
