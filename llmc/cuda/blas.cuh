// Matrix products through cuBLASLt, with one plan kept per kind of product.
#pragma once
#include <cublasLt.h>

#include <array>
#include <map>
#include <string>

#include "llmc/base/numeric.h"
#include "llmc/cuda/runtime.cuh"

namespace llmc {

// In cuBLASLt's column-major terms: d (m, n) = epilogue(op(a) op(b)), or d += that. a and b are floatX.
struct Gemm {
    bool transpose_a, transpose_b;
    int64_t m, n, k;
    const void *a, *b;
    void* d;
    DType d_type;
    bool accumulate = false;
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void* bias = nullptr;  // (m)
    const void* aux = nullptr;   // (m, n): GELU's input, which one epilogue writes and another reads
};

class Blas {
public:
    Blas(cudaStream_t stream, void* workspace, size_t workspace_bytes, bool allow_tf32);

    // False if the library has no kernel for it.
    bool try_run(const Gemm& gemm);
    void run(const Gemm& gemm);

    std::string describe() const;

private:
    using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
    struct Plan {
        Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
        Layout a, b, d;
        cublasLtMatmulHeuristicResult_t choice{};
        int choices = 0;
    };
    Plan make_plan(const Gemm& gemm) const;

    Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
    cudaStream_t stream_;
    void* workspace_;
    size_t workspace_bytes_;
    bool tf32_;
    std::map<std::array<int64_t, 9>, Plan> plans_;
};

}  // namespace llmc
