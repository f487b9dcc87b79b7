#include "llmc/cuda/attention_cudnn.h"

#include <cudnn_frontend.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace llmc {
namespace {

namespace fe = cudnn_frontend;
using Shape = CudnnAttention::Shape;
using Graph = std::shared_ptr<fe::graph::Graph>;
using Pointers = std::unordered_map<int64_t, void*>;

enum Uid : int64_t { Q = 1, K, V, Y, Lse, DY, DQ, DK, DV };
constexpr int64_t kMiB = int64_t{1} << 20;

void check(fe::error_t&& status, const char* refusal) {
    if (status.is_bad()) throw CudnnRefusal(std::string(refusal) + ": " + status.get_message());
}

// `packed` is 3 for a part of qkv and 1 for y.
fe::graph::Tensor_attributes& as_heads(fe::graph::Tensor_attributes& tensor, Uid uid, Shape s, int64_t packed) {
    const int64_t row = packed * s.H * s.D;
    return tensor.set_uid(uid).set_dim({s.B, s.H, s.T, s.D}).set_stride({s.T * row, s.D, row, 1});
}

fe::graph::Tensor_attributes& as_lse(fe::graph::Tensor_attributes& tensor, Shape s) {
    return tensor.set_uid(Lse)
        .set_dim({s.B, s.H, s.T, 1})
        .set_stride({s.H * s.T, s.T, 1, 1})
        .set_data_type(fe::DataType_t::FLOAT);
}

Graph build(cudnnHandle_t handle, Shape s, bool backward) {
    auto graph = std::make_shared<fe::graph::Graph>();
    graph->set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const auto input = [&](Uid uid, int64_t packed) {
        fe::graph::Tensor_attributes tensor;
        return graph->tensor(as_heads(tensor, uid, s, packed));
    };
    const auto q = input(Q, 3), k = input(K, 3), v = input(V, 3);
    const float scale = 1 / std::sqrt(float(s.D));
    if (backward) {
        fe::graph::Tensor_attributes lse;
        auto attributes = fe::graph::SDPA_backward_attributes();
        attributes.set_causal_mask(true).set_attn_scale(scale).set_deterministic_algorithm(true);
        const auto [dq, dk, dv] =
            graph->sdpa_backward(q, k, v, input(Y, 1), input(DY, 1), graph->tensor(as_lse(lse, s)), attributes);
        as_heads(*dq, DQ, s, 3).set_output(true);
        as_heads(*dk, DK, s, 3).set_output(true);
        as_heads(*dv, DV, s, 3).set_output(true);
    } else {
        auto attributes = fe::graph::SDPA_attributes();
        attributes.set_generate_stats(true).set_causal_mask(true).set_attn_scale(scale);
        const auto [y, lse] = graph->sdpa(q, k, v, attributes);
        as_heads(*y, Y, s, 1).set_output(true);
        as_lse(*lse, s).set_output(true);
    }
    check(graph->build(handle, {fe::HeurMode_t::A}), "cuDNN has no plan");
    return graph;
}

// The deterministic backward pass keeps a BF16 score matrix a head, or an FP32 dQ, and two floats a row.
int64_t workspace_estimate(Shape s) {
    const int64_t T = (s.T + 127) / 128 * 128;
    return s.B * s.H * T * (std::max(2 * T, 4 * s.D) + 8) + 16 * kMiB;
}

int64_t next_smaller_divisor(int64_t B, int64_t rows) {
    for (rows--; rows > 1 && B % rows != 0;) rows--;
    return rows;
}

// The most sequences, dividing B, whose estimate stays within `bytes`; at least one.
int64_t rows_within(Shape s, int64_t bytes) {
    const int64_t B = s.B;
    while (s.B > 1 && workspace_estimate(s) > bytes) s.B = next_smaller_divisor(B, s.B);
    return s.B;
}

class PlannedAttention final : public CudnnAttention {
public:
    PlannedAttention(Shape shape, cudaStream_t stream, int64_t forward_bytes, int64_t backward_bytes) : shape_(shape) {
        cudnnHandle_t handle = nullptr;
        cudnnStatus_t status = cudnnCreate(&handle);
        handle_.reset(handle);
        if (status == CUDNN_STATUS_SUCCESS) status = cudnnSetStream(handle, stream);
        if (status != CUDNN_STATUS_SUCCESS) {
            throw CudnnRefusal(std::string("cuDNN does not start: ") + cudnnGetErrorString(status));
        }
        forward_ = fit(false, shape.B, forward_bytes);
        try {
            // The frontend starts cuDNN's workspace 4 B H T bytes in, unrounded. A misaligned access cannot be
            // recovered from.
            if (shape.T % 64 != 0) throw CudnnRefusal("cuDNN's backward pass is used when -t is a multiple of 64");
            if (shape.backward) backward_ = fit(true, rows_within(shape, backward_bytes), backward_bytes);
        } catch (const CudnnRefusal& refusal) {
            backward_refusal_ = refusal.what();
        }
    }

    const std::string& backward_refusal() const override { return backward_refusal_; }

    void forward(void* y, float* lse, void* qkv, void* workspace) override {
        for (int64_t b = 0; b < shape_.B; b += forward_.rows)
            execute(forward_, forward_pointers(y, lse, qkv, b), workspace);
    }

    void backward(void* dqkv, const void* dy, void* y, float* lse, void* qkv, void* workspace) override {
        for (int64_t b = 0; b < shape_.B; b += backward_.rows) {
            Pointers pointers = forward_pointers(y, lse, qkv, b);
            pointers.insert({{DY, part(const_cast<void*>(dy), b, 1, 0)},
                             {DQ, part(dqkv, b, 3, 0)},
                             {DK, part(dqkv, b, 3, 1)},
                             {DV, part(dqkv, b, 3, 2)}});
            execute(backward_, std::move(pointers), workspace);
        }
    }

    std::string describe() const override {
        const size_t version = cudnnGetVersion();
        return "cuDNN " + std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100);
    }

private:
    struct Pass {
        Graph graph;
        int64_t rows = 0;  // sequences an execution
    };

    Pass fit(bool backward, int64_t rows, int64_t workspace_bytes) const {
        for (; rows > 0; rows = next_smaller_divisor(shape_.B, rows)) {
            Graph graph = build(handle_.get(), {rows, shape_.T, shape_.H, shape_.D}, backward);
            if (graph->get_workspace_size() <= workspace_bytes) return {std::move(graph), rows};
        }
        throw CudnnRefusal("cuDNN needs more workspace for one sequence than the memory plan holds");
    }

    void* part(void* tensor, int64_t b, int64_t packed, int64_t index) const {
        return static_cast<uint16_t*>(tensor) + (b * shape_.T * packed + index) * shape_.H * shape_.D;
    }

    Pointers forward_pointers(void* y, float* lse, void* qkv, int64_t b) const {
        return {{Q, part(qkv, b, 3, 0)},
                {K, part(qkv, b, 3, 1)},
                {V, part(qkv, b, 3, 2)},
                {Y, part(y, b, 1, 0)},
                {Lse, lse + b * shape_.H * shape_.T}};
    }

    // By value: the frontend adds short-lived pointers of its own to the map, so no map may serve twice.
    void execute(const Pass& pass, Pointers pointers, void* workspace) const {
        check(pass.graph->execute(handle_.get(), pointers, workspace), "cuDNN's plan does not run");
    }

    Shape shape_;
    std::unique_ptr<cudnnContext, cudnnStatus_t (*)(cudnnHandle_t)> handle_{nullptr, cudnnDestroy};
    Pass forward_, backward_;
    std::string backward_refusal_;
};

}  // namespace

int64_t CudnnAttention::workspace_allowance(Shape shape) {
    if (!shape.backward) return 0;
    shape.B = rows_within(shape, 2048 * kMiB);
    return workspace_estimate(shape);
}

std::unique_ptr<CudnnAttention> CudnnAttention::plan(Shape shape, cudaStream_t stream, int64_t forward_bytes,
                                                     int64_t backward_bytes) {
    return std::make_unique<PlannedAttention>(shape, stream, forward_bytes, backward_bytes);
}

}  // namespace llmc
