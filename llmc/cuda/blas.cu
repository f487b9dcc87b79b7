#include "llmc/cuda/blas.cuh"

#include <cstdlib>

namespace llmc {
namespace {

// Checkpoints store an index into the heuristic's list, so its length, the workspace's size and Plan::name must stay.
constexpr int kCandidates = 6;

void check_blas(cublasStatus_t status, const char* doing) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    fail("cuBLASLt failed to {}: {}; check the GPU with nvidia-smi, and that it has memory to spare", doing,
         cublasLtGetStatusString(status));
}

const char* type_name(cudaDataType_t type) {
    if (type == CUDA_R_8F_E4M3) return "E4M3";
    if (type == CUDA_R_8F_E5M2) return "E5M2";
    return name_of(type == CUDA_R_16BF ? DType::BF16 : DType::FP32);
}

[[noreturn]] void fail_without_kernel(const Gemm& g) {
    fail("{} has no {} kernel for a product of {} x {} x {} on this GPU; try another -b or -t, or a newer CUDA",
         blas_version(), type_name(g.a.type), g.m, g.n, g.k);
}

// The heuristic assumes 256 bytes unless it is told less. In a batch, later matrices may be aligned to 16 only.
uint32_t common_alignment(const Gemm& g) {
    uintptr_t bits = g.batch > 1 ? 16 : 256;
    for (const void* matrix : {g.a.data, g.b.data, g.c, static_cast<const void*>(g.d)})
        bits |= reinterpret_cast<uintptr_t>(matrix);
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

template <class T>
void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute, T value) {
    check_blas(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value), "describe a matrix");
}

int32_t get(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
    int32_t value = 0;
    size_t written = 0;
    check_blas(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, sizeof value, &written),
               "describe a kernel");
    return value;
}

void set_pointers(cublasLtMatmulDesc_t operation, const Gemm& g) {
    if (g.bias) set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.bias);
    if (g.aux) set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, g.aux);
    if (g.a.scale) set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, g.a.scale);
    if (g.b.scale) set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, g.b.scale);
}

cublasLtMatrixLayout_t make_layout(const Factor& matrix, int64_t rows, int64_t columns, int32_t batch) {
    if (matrix.transposed) std::swap(rows, columns);
    cublasLtMatrixLayout_t layout = nullptr;
    check_blas(cublasLtMatrixLayoutCreate(&layout, matrix.type, rows, columns, std::max(rows, matrix.stride)),
               "describe a matrix");
    if (batch == 1) return layout;
    set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, rows * columns);
    return layout;
}

}  // namespace

// Device leaves NVIDIA_TF32_OVERRIDE in the environment only where it forbids TF32.
Blas::Blas(BlasStream main, Tuner& tuner, bool allow_tf32)
    : main_(main),
      tuner_(tuner),
      faults_(properties(tuner.device())),
      tf32_(allow_tf32 && !getenv("NVIDIA_TF32_OVERRIDE")) {
    cublasLtHandle_t handle = nullptr;
    check_blas(cublasLtCreate(&handle), "start");
    handle_.reset(handle);
}

// Without a workspace, K is not split either.
std::vector<Blas::Kernel> Blas::ask_heuristic(const Plan& plan, const Gemm& g, int64_t workspace_bytes) const {
    cublasLtMatmulPreference_t preference = nullptr;
    check_blas(cublasLtMatmulPreferenceCreate(&preference), "set a preference");
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
    set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(workspace_bytes));
    // The other split-K schemes keep partial sums in the output's type.
    set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t(workspace_bytes > 0 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE));
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
        set(preference, attribute, common_alignment(g));
    }
    cublasLtMatmulHeuristicResult_t results[kCandidates] = {};
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_.get(), plan.operation.get(), plan.a.get(), plan.b.get(), plan.d.get(),
                                       plan.d.get(), preference, kCandidates, results, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
    check_blas(status, "choose a kernel");
    std::vector<Kernel> kernels;
    for (int i = 0; i < found; i++) {
        if (results[i].state == CUBLAS_STATUS_SUCCESS) kernels.push_back({results[i].algo, workspace_bytes});
    }
    return kernels;
}

// The fault needs each part of K to be a whole number of the kernel's stages, whose sizes are all multiples of 8.
bool Blas::is_sound(const Kernel& kernel, const Gemm& g) const {
    if (!faults_.uneven_split || get(kernel.algorithm, CUBLASLT_ALGO_CONFIG_ID) != 66) return true;
    const int32_t splits = get(kernel.algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
    return splits <= 1 || g.k % splits == 0 || g.k / splits % 8 != 0;
}

// What may take the place of a kernel that is faulty, or that the library refuses to run. The best comes first.
std::vector<Blas::Kernel> Blas::stand_ins(const Plan& plan, const Gemm& g) const {
    std::vector<Kernel> sound;
    for (const int64_t workspace_bytes : {kBlasWorkspaceBytes, int64_t{0}}) {
        for (const Kernel& kernel : ask_heuristic(plan, g, workspace_bytes)) {
            if (is_sound(kernel, g)) sound.push_back(kernel);
        }
    }
    return sound;
}

// A faulty kernel is replaced, and not removed, so that the others keep their indices.
std::vector<Blas::Kernel> Blas::find_candidates(const Plan& plan, const Gemm& g) const {
    std::vector<Kernel> candidates = ask_heuristic(plan, g, kBlasWorkspaceBytes);
    if (candidates.empty()) return stand_ins(plan, g);
    for (Kernel& kernel : candidates) {
        if (is_sound(kernel, g)) continue;
        const std::vector<Kernel> others = stand_ins(plan, g);
        if (others.empty()) return {};
        kernel = others[0];
    }
    return candidates;
}

Blas::Plan Blas::make_plan(const Gemm& g) const {
    Plan plan;
    plan.name = fmt::format("{} products {}x{}x{} {}{} {}{} to {} epilogue {} aligned {}", g.batch, g.m, g.n, g.k,
                            type_name(g.a.type), g.a.transposed ? "'" : "", type_name(g.b.type),
                            g.b.transposed ? "'" : "", name_of(g.d_type), int(g.epilogue), common_alignment(g));
    if (g.a.stride + g.b.stride > 0) plan.name += fmt::format(" strides {} {}", g.a.stride, g.b.stride);
    cublasLtMatmulDesc_t operation = nullptr;
    check_blas(
        cublasLtMatmulDescCreate(&operation, tf32_ ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "describe a product");
    plan.operation.reset(operation);
    set(operation, CUBLASLT_MATMUL_DESC_TRANSA, g.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(operation, CUBLASLT_MATMUL_DESC_TRANSB, g.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, g.epilogue);
    if (g.aux) set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, g.m);
    if (g.fast_accumulation) set(operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    set_pointers(operation, g);  // the heuristic looks at them
    plan.a.reset(make_layout(g.a, g.m, g.k, g.batch));
    plan.b.reset(make_layout(g.b, g.k, g.n, g.batch));
    plan.d.reset(make_layout({g.d, false, cuda_type(g.d_type), nullptr, g.d_stride}, g.m, g.n, g.batch));
    plan.candidates = find_candidates(plan, g);
    return plan;
}

Blas::Plan& Blas::plan_for(const Gemm& g) {
    const std::array<int64_t, 15> key{g.m,
                                      g.n,
                                      g.k,
                                      g.a.transposed,
                                      g.b.transposed,
                                      g.a.type,
                                      g.b.type,
                                      int64_t(g.d_type),
                                      g.batch,
                                      g.epilogue,
                                      g.fast_accumulation,
                                      common_alignment(g),
                                      g.a.stride,
                                      g.b.stride,
                                      g.d_stride};
    const auto found = plans_.find(key);
    return found != plans_.end() ? found->second : plans_.emplace(key, make_plan(g)).first->second;
}

// cuBLASLt 13.5.1 to 13.6.0 refuse some kernels that they have just offered for a product with one row [6435705], as
// each generated token is. The first stand-in that runs keeps the place.
void Blas::multiply(Plan& plan, int index, const Gemm& g, float beta, BlasStream on) const {
    const auto run = [&](const Kernel& kernel) {
        const cublasStatus_t status = cublasLtMatmul(
            handle_.get(), plan.operation.get(), &g.alpha, g.a.data, plan.a.get(), g.b.data, plan.b.get(), &beta, g.c,
            plan.d.get(), g.d, plan.d.get(), &kernel.algorithm, on.workspace, kernel.workspace_bytes, on.stream);
        if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_blas(status, "run a product");
        return status == CUBLAS_STATUS_SUCCESS;
    };
    if (run(plan.candidates[index])) return;
    for (const Kernel& kernel : stand_ins(plan, g)) {
        plan.candidates[index] = kernel;
        if (run(kernel)) return;
    }
    fail_without_kernel(g);
}

void Blas::run(const Gemm& g, BlasStream on) {
    Plan& plan = plan_for(g);
    if (plan.candidates.empty()) fail_without_kernel(g);
    set_pointers(plan.operation.get(), g);
    if (g.d_stride > g.m) return multiply(plan, 0, g, g.beta, on);  // the tuner compares dense results only
    Candidates candidates{int(plan.candidates.size()), [&](int index) { multiply(plan, index, g, g.beta, on); }, {}};
    candidates.results[0] = {static_cast<std::byte*>(g.d), g.d_type, g.m * g.n * g.batch};
    if (g.aux && g.epilogue != CUBLASLT_EPILOGUE_DGELU)
        candidates.results[1] = {static_cast<std::byte*>(g.aux), g.d_type, g.m * g.n};
    // A product that adds to its result is checked by adding it to itself, which tries both values of beta.
    if (g.beta != 0 && g.c == g.d) candidates.prepare = [&](int index) { multiply(plan, index, g, 0, on); };
    tuner_.run(plan.name, candidates);
}

std::string Blas::describe() const { return blas_version() + (tf32_ ? " with TF32" : ""); }

}  // namespace llmc
