// Matrix products through cuBLASLt, with one plan kept per kind of product.
#pragma once
#include <cublasLt.h>

#include <array>
#include <map>
#include <string>
#include <vector>

#include "llmc/cuda/blas_faults.h"
#include "llmc/cuda/tuner.cuh"

namespace llmc {

constexpr cudaDataType_t cuda_type(DType dtype) { return dtype == DType::BF16 ? CUDA_R_16BF : CUDA_R_32F; }

struct Factor {
    const void* data;
    bool transposed = false;
    cudaDataType_t type = cuda_type(kPrecision);
    const float* scale = nullptr;  // on the device; what FP8 values are to be multiplied by
    int64_t stride = 0;            // between its columns, if it is part of a larger matrix
};

// In cuBLASLt's column-major terms: d (m, n) = epilogue(alpha op(a) op(b) + beta c).
struct Gemm {
    int64_t m, n, k;
    Factor a, b;
    void* d;
    DType d_type = kPrecision;
    float alpha = 1, beta = 0;
    const void* c = d;
    int32_t batch = 1;  // this many of each matrix lie one behind the other
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void* bias = nullptr;      // (m)
    void* aux = nullptr;             // (m, n): GELU's input, which one epilogue writes and another reads
    bool fast_accumulation = false;  // FP8 sums skip their periodic promotion to full FP32
    int64_t d_stride = 0;            // as a Factor's
};

// Products that run at the same time need a workspace each.
constexpr int64_t kBlasWorkspaceBytes = 64 * kMiB;
struct BlasStream {
    cudaStream_t stream;
    void* workspace;
};

class Blas {
public:
    Blas(BlasStream main, Tuner& tuner, bool allow_tf32);

    bool has_kernel(const Gemm& gemm) { return !plan_for(gemm).candidates.empty(); }
    void run(const Gemm& gemm) { run(gemm, main_); }
    void run(const Gemm& gemm, BlasStream on);

    const BlasFaults& faults() const { return faults_; }
    std::string describe() const;

private:
    using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
    struct Kernel {
        cublasLtMatmulAlgo_t algorithm;
        int64_t workspace_bytes;  // that the heuristic was offered
    };
    struct Plan {
        std::string name;
        Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
        Layout a, b, d;
        std::vector<Kernel> candidates;  // in the heuristic's order
    };
    Plan& plan_for(const Gemm& gemm);
    Plan make_plan(const Gemm& gemm) const;
    std::vector<Kernel> ask_heuristic(const Plan& plan, const Gemm& gemm, int64_t workspace_bytes) const;
    bool is_sound(const Kernel& kernel, const Gemm& gemm) const;
    std::vector<Kernel> stand_ins(const Plan& plan, const Gemm& gemm) const;
    std::vector<Kernel> find_candidates(const Plan& plan, const Gemm& gemm) const;
    void multiply(Plan& plan, int index, const Gemm& gemm, float beta, BlasStream on) const;

    Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
    BlasStream main_;
    Tuner& tuner_;
    BlasFaults faults_;
    bool tf32_;
    std::map<std::array<int64_t, 15>, Plan> plans_;
};

}  // namespace llmc
