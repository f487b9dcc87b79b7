// Matrix products on the CPU. They always sum in FP32.
#pragma once
#include "llmc/cpu/kernel.h"

namespace llmc {

// A row-major matrix, or its transpose.
struct Matrix {
    template <class T>
    Matrix(const T* data, int64_t stride, bool transposed = false)
        : values(array_of(data, 0)), stride(stride), transposed(transposed) {}

    // The part that starts at this row and column.
    Matrix from(int64_t row, int64_t column) const {
        Matrix part = *this;
        part.values.data = values.at(transposed ? column * stride + row : row * stride + column);
        return part;
    }

    Array values;
    int64_t stride;
    bool transposed;
};

// c (m, n) = a (m, k) b (k, n), or c += that if it `adds`.
struct Gemm {
    Matrix a, b;
    int64_t m, n, k;
    bool adds = false;
};

// Runs on the calling thread. The factors may differ in type.
void gemm(float* c, int64_t c_stride, const Gemm& g);

// Runs on all threads, in tiles, and hands each row of a tile to `finish` while it is in the cache. `offset` is where
// that row lies in the dense matrix c. An FP32 c holds the sums itself; a BF16 one is left for `finish` to write.
using FinishRow = std::function<void(float* sums, int64_t offset, int64_t column, int64_t count)>;
void parallel_gemm(const Array& c, const Gemm& g, const FinishRow& finish);

// Our own kernels, for FP32 factors on x86. The result depends on neither `simd` nor how c is cut into products.
bool own_gemm(float* c, int64_t c_stride, const Gemm& g, Simd simd = widest_simd());  // false if it has none

// The two libraries. OpenBLAS takes FP32 factors, and oneDNN takes BF16 ones.
void openblas_gemm(float* c, int64_t c_stride, const Gemm& g);
bool onednn_gemm(float* c, int64_t c_stride, const Gemm& g);  // false, with nothing done, if it has no fast kernel
bool onednn_is_fast();

}  // namespace llmc
