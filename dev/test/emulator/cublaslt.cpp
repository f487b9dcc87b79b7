// cuBLASLt as plain loops, by its documented conventions: column-major, with the epilogue after the sum.
// EMULATED_BLAS_FAULT spoils the second candidate of every product, or the GELU epilogues:
//   one-value      its last value is wrong          unwritten      it leaves that value alone
//   nan            that value is NaN                unrepeatable   its last digits change from call to call
//   overwrites     it ignores beta                  epilogue       GELU is ReLU
// Or it plays a fault from NVIDIA's release notes. A test gives the version and the GPU that have it:
//   concurrent     a product on a second stream is wrong
//   uneven-split   a product that splits K leaves out the remainder
//   one-row        with one row, the first kernel is refused; or those with a workspace (one-row-workspace); or all
//                  (one-row-all)
//   fp8-hang       an FP8 product that adds to its result never ends
#include <cublasLt.h>
#include <cuda_fp8.h>
#include <unistd.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "dev/test/emulator/emulator.h"
#include "llmc/base/numeric.h"

// The real library reads these variables when a handle is made.
struct EmulatedBlas {
    std::string tf32_override = getenv("NVIDIA_TF32_OVERRIDE") ? getenv("NVIDIA_TF32_OVERRIDE") : "";
    bool emulates_fp32 = getenv("CUBLAS_EMULATE_SINGLE_PRECISION") != nullptr;
    cudaStream_t first_stream = nullptr;
};

struct EmulatedProduct {
    cublasOperation_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    void *bias = nullptr, *aux = nullptr;
    int64_t aux_stride = 0;
    const float *a_scale = nullptr, *b_scale = nullptr;
    int8_t fast_accumulation = 0;
    bool tf32 = false;
    int32_t splits = 1;
};

struct EmulatedLayout {
    cudaDataType_t type;
    int64_t rows, columns, stride;
    int32_t batch = 1;
    int64_t batch_stride = 0;

    int64_t element_bytes() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_16BF ? 2 : 1; }
};

struct EmulatedPreference {
    uint64_t workspace_bytes = 0;
    uint32_t reduction_schemes = 0, alignment = 256;
};

namespace {

using llmc::bf16;

template <class T>
cublasStatus_t assign(T& field, const void* value, size_t bytes) {
    if (bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t create(T** handle, T value = {}) {
    *handle = new T(value);
    return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t destroy(T* handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

struct Matrix {
    void* data;
    EmulatedLayout layout;

    Matrix of_batch(int64_t index) const {
        return {static_cast<char*>(data) + index * layout.batch_stride * layout.element_bytes(), layout};
    }

    float get(int64_t row, int64_t column) const {
        const int64_t at = column * layout.stride + row;
        if (layout.element_bytes() == 1)
            return emulator::from_fp8(static_cast<uint8_t*>(data)[at],
                                      layout.type == CUDA_R_8F_E4M3 ? __NV_E4M3 : __NV_E5M2);
        return layout.type == CUDA_R_32F ? static_cast<float*>(data)[at] : to_float(static_cast<bf16*>(data)[at]);
    }

    void set(int64_t row, int64_t column, float value) const {
        const int64_t at = column * layout.stride + row;
        if (layout.type == CUDA_R_32F) {
            static_cast<float*>(data)[at] = value;
        } else {
            static_cast<bf16*>(data)[at] = llmc::round_to<bf16>(value);
        }
    }

    // Each of `count` rows (or columns), with its k elements side by side.
    std::vector<float> lines(bool rows, int64_t count, int64_t k) const {
        if (count != (rows ? layout.rows : layout.columns) || k != (rows ? layout.columns : layout.rows)) {
            emulator::misuse("a product whose shapes do not agree");
        }
        std::vector<float> values(count * k);
        for (int64_t i = 0; i < count * k; i++) values[i] = rows ? get(i / k, i % k) : get(i % k, i / k);
        return values;
    }
};

// Both operands are our own copies, so the sanitizers would only make this slow.
__attribute__((no_sanitize("address", "undefined"))) float dot(const float* a, const float* b, int64_t k) {
    float sums[4] = {};
    int64_t i = 0;
    for (; i + 4 <= k; i += 4) {
        sums[0] += a[i] * b[i];
        sums[1] += a[i + 1] * b[i + 1];
        sums[2] += a[i + 2] * b[i + 2];
        sums[3] += a[i + 3] * b[i + 3];
    }
    for (; i < k; i++) sums[0] += a[i] * b[i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Keeps 11 significant bits, as TF32 and the hardware's tanh do.
float to_11_bits(float value) {
    return std::isfinite(value) ? llmc::bit_cast<float>((llmc::bit_cast<uint32_t>(value) + 0x1000) & ~0x1fffU) : value;
}

const std::string& fault() {
    static const std::string name = emulator::setting("BLAS_FAULT", "");
    return name;
}

struct Gelu {
    double value, slope;
};

Gelu gelu(double x) {
    static const bool hardware_tanh = emulator::number_setting("HARDWARE_TANH", 0);
    if (fault() == "epilogue") return {std::max(x, 0.0), x > 0 ? 1.0 : 0.0};
    const double a = std::sqrt(2 / M_PI), b = 0.044715, exact = std::tanh(a * (x + b * x * x * x));
    const double t = hardware_tanh ? to_11_bits(float(exact)) : exact;
    return {x / 2 * (1 + t), (1 + t) / 2 + x / 2 * (1 - t * t) * a * (1 + 3 * b * x * x)};
}

float apply_epilogue(const EmulatedProduct& p, cudaDataType_t type, int64_t row, int64_t column, float value) {
    const Matrix bias{p.bias, {type, 0, 0, 0}}, aux{p.aux, {type, 0, 0, p.aux_stride}};
    if (p.epilogue == CUBLASLT_EPILOGUE_BIAS || p.epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS)
        value += bias.get(row, 0);
    if (p.epilogue == CUBLASLT_EPILOGUE_GELU_AUX || p.epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS) {
        aux.set(row, column, value);
        return float(gelu(value).value);
    }
    if (p.epilogue != CUBLASLT_EPILOGUE_DGELU) return value;
    return float(value * gelu(aux.get(row, column)).slope);
}

// Like real ones, the candidates differ in their last digits.
void multiply(const EmulatedProduct& p, int candidate, float alpha, Matrix a, Matrix b, float beta, Matrix c,
              Matrix d) {
    const int64_t m = d.layout.rows, n = d.layout.columns;
    const int64_t k = p.transpose_a == CUBLAS_OP_N ? a.layout.columns : a.layout.rows;
    std::vector<float> left = a.lines(p.transpose_a == CUBLAS_OP_N, m, k);
    std::vector<float> right = b.lines(p.transpose_b == CUBLAS_OP_T, n, k);
    for (std::vector<float>* operand : {&left, &right}) {
        if (p.tf32) std::transform(operand->begin(), operand->end(), operand->begin(), to_11_bits);
    }
    const auto has_fault = [&](const char* name) { return candidate == 1 && fault() == name; };
    static int calls = 0;
    if (has_fault("unrepeatable")) alpha *= 1 + 0x1p-18F * float(calls++ % 7);
    if (has_fault("overwrites")) beta = 0;
    static bool stalled = false;  // once, for as long as the tuner's whole budget
    if (candidate == 1 && !std::exchange(stalled, true)) usleep(1000 * emulator::number_setting("STALL_MS", 0));
    const int64_t summed = fault() == "uneven-split" && k / p.splits % 8 == 0 ? k - k % p.splits : k;
    const float last_before = d.get(m - 1, n - 1);
    alpha *= (p.a_scale ? *p.a_scale * *p.b_scale : 1) * (1 + 0x1p-22F * float(candidate));
    for (int64_t column = 0; column < n; column++) {
        for (int64_t row = 0; row < m; row++) {
            const float value =
                alpha * dot(&left[row * k], &right[column * k], summed) + (beta != 0 ? beta * c.get(row, column) : 0);
            d.set(row, column, apply_epilogue(p, d.layout.type, row, column, value));
        }
    }
    if (has_fault("one-value")) d.set(m - 1, n - 1, 100 * (d.get(m - 1, n - 1) + 1));
    if (has_fault("unwritten")) d.set(m - 1, n - 1, last_before);
    if (has_fault("nan")) d.set(m - 1, n - 1, NAN);
}

bool refuses_one_row(int candidate, size_t workspace_bytes) {
    return (fault() == "one-row" && candidate == 0) || (fault() == "one-row-workspace" && workspace_bytes > 0) ||
           fault() == "one-row-all";
}

// What Hopper's FP8 kernels ask for.
bool is_supported(const EmulatedProduct& p, const EmulatedLayout& a, const EmulatedLayout& b) {
    if (a.element_bytes() != 1) return a.type == b.type && !p.a_scale && !p.b_scale;
    const auto aligned = [](const float* scale) { return scale && reinterpret_cast<uintptr_t>(scale) % 16 == 0; };
    return emulator::number_setting("CAPABILITY", 90) >= 89 && b.element_bytes() == 1 &&
           (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3) && p.transpose_a == CUBLAS_OP_T &&
           p.transpose_b == CUBLAS_OP_N && a.stride % 16 == 0 && a.columns % 16 == 0 && aligned(p.a_scale) &&
           aligned(p.b_scale);
}

}  // namespace

size_t cublasLtGetVersion() { return emulator::number_setting("BLAS_VERSION", 0); }
const char* cublasLtGetStatusString(cublasStatus_t status) {
    constexpr const char* kTexts[] = {"success", "invalid value", "not supported", "allocation failed"};
    return kTexts[status];
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    return emulator::take_memory("BLAS_HANDLE_MIB") ? create(handle) : CUBLAS_STATUS_ALLOC_FAILED;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    emulator::return_memory("BLAS_HANDLE_MIB");
    return destroy(handle);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) { return destroy(product); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) { return create(preference); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return destroy(preference); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t compute,
                                        cudaDataType_t /*scale*/) {
    create(product);
    (*product)->tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType_t type, uint64_t rows,
                                          uint64_t columns, int64_t stride) {
    if (stride < int64_t(rows) || stride % 8 != 0)
        emulator::misuse("a leading dimension that tensor cores do not take");
    return create(layout, {type, int64_t(rows), int64_t(columns), stride});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* value,
                                                size_t bytes) {
    return attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? assign(layout->batch, value, bytes)
                                                           : assign(layout->batch_stride, value, bytes);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
    switch (attribute) {
        case CUBLASLT_MATMUL_DESC_TRANSA: return assign(product->transpose_a, value, bytes);
        case CUBLASLT_MATMUL_DESC_TRANSB: return assign(product->transpose_b, value, bytes);
        case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(product->epilogue, value, bytes);
        case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(product->bias, value, bytes);
        case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER: return assign(product->aux, value, bytes);
        case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return assign(product->a_scale, value, bytes);
        case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return assign(product->b_scale, value, bytes);
        case CUBLASLT_MATMUL_DESC_FAST_ACCUM: return assign(product->fast_accumulation, value, bytes);
        default: return assign(product->aux_stride, value, bytes);
    }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t bytes) {
    switch (attribute) {
        case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return assign(preference->workspace_bytes, value, bytes);
        case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return assign(preference->reduction_schemes, value, bytes);
        default: return assign(preference->alignment, value, bytes);
    }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t product,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
    if (product->aux && !emulator::number_setting("GELU_EPILOGUES", 1)) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (!is_supported(*product, *a, *b)) return CUBLAS_STATUS_NOT_SUPPORTED;
    *found = std::min(wanted, 2);
    // EMULATED_SPLITS=31 splits K in three for the first candidate, and not at all for the second.
    const std::string splits = preference->reduction_schemes ? emulator::setting("SPLITS", "11") : "11";
    for (int i = 0; i < *found; i++) results[i] = {{preference->alignment, i, splits[i] - '0'}, CUBLAS_STATUS_SUCCESS};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algo,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute, void* value,
                                                    size_t bytes, size_t* written) {
    if (bytes != sizeof(int32_t)) return CUBLAS_STATUS_INVALID_VALUE;
    *static_cast<int32_t*>(value) = attribute == CUBLASLT_ALGO_CONFIG_ID ? 66 : algo->splits;
    *written = bytes;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t product, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algo, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    emulator::require_device_memory(workspace, workspace_bytes);
    static const bool loaded = emulator::take_memory("BLAS_MODULE_MIB");
    if (!loaded) return CUBLAS_STATUS_ALLOC_FAILED;
    if (d_layout->columns == 1 && refuses_one_row(algo->index, workspace_bytes)) return CUBLAS_STATUS_NOT_SUPPORTED;
    while (fault() == "fp8-hang" && a_layout->element_bytes() == 1 && *static_cast<const float*>(beta) != 0) pause();

    EmulatedProduct as_run = *product;
    as_run.splits = algo->splits;
    as_run.tf32 = handle->tf32_override.empty() ? product->tf32 : handle->tf32_override != "0";
    float error = handle->emulates_fp32 ? 1 + 0x1p-20F : 1;
    if (!handle->first_stream) handle->first_stream = stream;
    if (fault() == "concurrent" && stream != handle->first_stream) error = 2;
    const auto operand = [&](const void* data, cublasLtMatrixLayout_t layout) {
        emulator::require_device_memory(
            data,
            ((layout->batch - 1) * layout->batch_stride + layout->columns * layout->stride) * layout->element_bytes());
        if (reinterpret_cast<uintptr_t>(data) % std::max(algo->alignment, 16U) != 0)
            emulator::misuse("a misaligned operand");
        return Matrix{const_cast<void*>(data), *layout};
    };
    emulator::queue(stream,
                    [p = as_run, candidate = algo->index, scale = error * *static_cast<const float*>(alpha),
                     left = operand(a, a_layout), right = operand(b, b_layout), keep = *static_cast<const float*>(beta),
                     old = operand(c, c_layout), result = operand(d, d_layout)] {
                        for (int64_t i = 0; i < result.layout.batch; i++) {
                            multiply(p, candidate, scale, left.of_batch(i), right.of_batch(i), keep, old.of_batch(i),
                                     result.of_batch(i));
                        }
                        emulator::spend(candidate == emulator::number_setting("FASTEST", 0) ? 1 : 2);
                    });
    return CUBLAS_STATUS_SUCCESS;
}
