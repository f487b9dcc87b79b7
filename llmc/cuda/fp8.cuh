// FP8 copies of a product's operands, each scaled by a power of two that follows from its largest magnitude, its amax.
#pragma once
#include <map>

#include "llmc/cuda/blas.cuh"

namespace llmc {

// Hopper takes FP8 operands only with the summed axis contiguous, so a matrix may be needed both ways.
struct Quantized {
    uint8_t *plain, *transposed;  // either may be null
    float* scale;
    cudaDataType_t type;
};

// Weights and activations take E4M3, for its precision. Gradients take E5M2, for its range.
class Fp8Operands {
public:
    static int64_t workspace_bytes(const OpsConfig& config);

    Fp8Operands(Device& device, const OpsConfig& config);

    // Each result lasts until the next call for an operand of its kind.
    Quantized input(OperandIn x, bool transposed);
    Quantized gradient(OperandIn dy);
    Quantized weight(OperandIn w, bool transposed);

    // These two record the amax, and in the same pass write the copy that input() or gradient() will be asked for.
    // y = GELU(pre); without `pre`, y holds its values already.
    void write_input(OperandOut y, In<2> pre, bool transposed);

    // dy *= GELU'(pre), if there is a `pre`. Also writes rows that add up to dy's column sums, and returns how many.
    int64_t write_gradient(OperandOut dy, In<2> pre, float* partial_sums);

    // Precedes any other kernel that writes an operand and records its amax. Returns that amax, which may be null.
    float* reset_amax(OperandOut values);

    void forget_weights();

private:
    struct Memory {
        uint8_t *input, *gradient, *weights;
        float *scales, *guesses;
    };
    static Memory lay_out(Arena& arena, const OpsConfig& config);

    Quantized input_copy(bool transposed) const;
    Quantized gradient_copy(int64_t size) const;
    int64_t write(const Quantized& to, OperandOut values, In<2> pre, float* partial_sums);
    void quantize(const Quantized& to, OperandIn values, float* guess = nullptr) const;

    cudaStream_t stream_;
    int multiprocessors_;
    bool keeps_weights_, exact_gelu_;
    DeviceBuffer buffer_;
    Memory memory_;

    // The matrices whose copies lie ready, if any.
    const floatX *written_input_ = nullptr, *written_gradient_ = nullptr;
    bool written_transposed_ = false;

    struct KnownWeight {
        float* amax;
        Quantized copy;
    };
    std::map<int64_t, KnownWeight> weights_;  // by site
    int64_t kept_bytes_ = 0;
};

}  // namespace llmc
