#include "llmc/cuda/attention_cudnn.h"

// No graph is ever saved, and the frontend's code for that is the larger part of its compile time.
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>

namespace llmc {
namespace {

namespace fe = cudnn_frontend;
using Pass = CudnnAttention::Pass;

enum Uid : int64_t { Q = 1, K, V, Y, Lse, DY, DQ, DK, DV, QkvOffsets, YOffsets, LseOffsets, QueryCounts, KeyCounts };
constexpr int64_t kMiB = int64_t{1} << 20;

// The frontend keeps tensors of its own at the start of a workspace, and gives the library what follows, unrounded.
// Those tensors need 16-byte alignment, and the library's part gets that of an allocation.
constexpr int64_t kTensorAlignment = 16, kWorkspaceAlignment = 256;

struct Graph : fe::graph::Graph {
    // How far into an aligned workspace the frontend must start for the library's part to be aligned too.
    int64_t padding() const { return -get_fe_workspace_size_subtree() & (kWorkspaceAlignment - 1); }
};

void check(fe::error_t&& status, const char* refusal) {
    if (status.is_bad()) throw CudnnRefusal(std::string(refusal) + ": " + status.get_message());
}

std::shared_ptr<Graph> describe_graph(Pass s) {
    using fe::graph::Tensor_attributes;
    using Tensor = std::shared_ptr<Tensor_attributes>;
    auto graph = std::make_shared<Graph>();
    graph->set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);

    // The columns of a DocumentTable. cuDNN calls a tensor with such offsets ragged.
    const auto column = [&](Uid uid, int64_t entries, fe::DataType_t type) -> Tensor {
        if (!s.packed) return nullptr;
        return graph->tensor(
            Tensor_attributes().set_uid(uid).set_dim({entries, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type));
    };
    const auto offsets = [&](Uid uid) { return column(uid, s.B + 1, fe::DataType_t::INT64); };
    const Tensor qkv_offsets = offsets(QkvOffsets), y_offsets = offsets(YOffsets), lse_offsets = offsets(LseOffsets);
    const auto with_mask = [&](auto attributes) {
        attributes.set_causal_mask(true).set_attn_scale(1 / std::sqrt(float(s.D)));
        if (!s.packed) return attributes;
        attributes.set_padding_mask(true)
            .set_seq_len_q(column(QueryCounts, s.B, fe::DataType_t::INT32))
            .set_seq_len_kv(column(KeyCounts, s.B, fe::DataType_t::INT32));
        return attributes;
    };

    const auto describe = [&](Tensor_attributes& tensor, Uid uid) -> Tensor_attributes& {
        tensor.set_uid(uid);
        if (uid == Lse) {
            tensor.set_dim({s.B, s.H, s.T, 1}).set_data_type(fe::DataType_t::FLOAT).set_ragged_offset(lse_offsets);
            return tensor.set_stride({s.H * s.T, s.packed ? 1 : s.T, s.packed ? s.H : 1, 1});
        }
        const bool like_y = uid == Y || uid == DY;
        const int64_t row = (like_y ? s.H : s.H + 2 * s.K) * s.D, heads = like_y || uid == Q || uid == DQ ? s.H : s.K;
        tensor.set_ragged_offset(like_y ? y_offsets : qkv_offsets);
        return tensor.set_dim({s.B, heads, s.T, s.D}).set_stride({s.T * row, s.D, row, 1});
    };
    const auto input = [&](Uid uid) {
        Tensor_attributes tensor;
        return graph->tensor(describe(tensor, uid));
    };
    const auto output = [&](const Tensor& tensor, Uid uid) { describe(*tensor, uid).set_output(true); };

    const Tensor q = input(Q), k = input(K), v = input(V);
    if (s.backward) {
        const auto attributes = with_mask(fe::graph::SDPA_backward_attributes()).set_deterministic_algorithm(true);
        const auto [dq, dk, dv] = graph->sdpa_backward(q, k, v, input(Y), input(DY), input(Lse), attributes);
        output(dq, DQ);
        output(dk, DK);
        output(dv, DV);
    } else {
        const auto [y, lse] = graph->sdpa(q, k, v, with_mask(fe::graph::SDPA_attributes()).set_generate_stats(true));
        output(y, Y);
        output(lse, Lse);
    }
    return graph;
}

// The deterministic backward pass keeps a BF16 score matrix a head, or an FP32 dQ, and two floats a row.
// With grouped heads, it also keeps dK and dV for every query head, in BF16.
int64_t workspace_estimate(Pass s) {
    const int64_t T = (s.T + 127) / 128 * 128;
    return s.B * s.H * T * (std::max(2 * T, 4 * s.D) + 8 + (s.K < s.H ? 4 * s.D : 0)) + 16 * kMiB;
}

int64_t next_smaller_divisor(int64_t B, int64_t rows) {
    for (rows--; rows > 1 && B % rows != 0;) rows--;
    return rows;
}

// The most sequences, dividing B, whose estimate stays within `bytes`; at least one.
int64_t rows_within(Pass s, int64_t bytes) {
    const int64_t B = s.B;
    while (s.B > 1 && workspace_estimate(s) > bytes) s.B = next_smaller_divisor(B, s.B);
    return s.B;
}

class PlannedAttention final : public CudnnAttention {
public:
    PlannedAttention(cudaStream_t stream, int major, const std::string& description) : major_(major) {
        if (cudnnGetVersion() == 91000 || cudnnGetVersion() == 91001) {
            throw CudnnRefusal("cuDNN 9.10.0 and 9.10.1 have known faults in attention; install 9.10.2 or later");
        }
        if (!description.empty()) {
            described_gpu_ = std::make_shared<fe::DeviceProperties>();
            check(described_gpu_->deserialize({description.begin(), description.end()}),
                  "cuDNN cannot read this GPU's description");
            return;
        }
        cudnnHandle_t handle = nullptr;
        cudnnStatus_t status = cudnnCreate(&handle);
        handle_.reset(handle);
        if (status == CUDNN_STATUS_SUCCESS) status = cudnnSetStream(handle, stream);
        if (status != CUDNN_STATUS_SUCCESS) {
            throw CudnnRefusal(std::string("cuDNN does not start: ") + cudnnGetErrorString(status));
        }
    }

    int64_t plan(Pass pass, int64_t workspace_bytes) override {
        if (plans_.count(pass) != 0) return plans_[pass].rows;
        if (pass.backward && major_ == 10 && cudnnGetVersion() < 91800) {
            throw CudnnRefusal(describe() + " has no deterministic one for this GPU; install cuDNN 9.18 or later");
        }
        if (pass.packed && major_ != 9 && major_ != 10)
            throw CudnnRefusal("cuDNN has no deterministic plan for packed records on this GPU");
        if (pass.packed && cudnnGetVersion() < 90600)
            throw CudnnRefusal(describe() + " cannot take packed records; install cuDNN 9.6 or later");
        const char* refusal = "cuDNN needs more workspace for one sequence than the memory plan holds";
        for (int64_t rows = pass.backward ? rows_within(pass, workspace_bytes) : pass.B; rows > 0;
             rows = next_smaller_divisor(pass.B, rows)) {
            const auto graph = describe_graph({rows, pass.T, pass.H, pass.D, pass.backward, pass.packed, pass.K});
            graph->set_device_properties(described_gpu_);
            check(graph->build(handle_.get(), {fe::HeurMode_t::A}), "cuDNN has no plan");
            // A misaligned access cannot be recovered from. Each part of the batch has its own start in lse.
            const int64_t lse_offset =
                rows < pass.B && !pass.packed ? rows * pass.H * pass.T * int64_t{sizeof(float)} : 0;
            if (graph->padding() % kTensorAlignment != 0 || lse_offset % kTensorAlignment != 0) {
                refusal = "cuDNN's workspace would be misaligned; make -b even and -t a multiple of 4";
            } else if (graph->get_workspace_size() <= workspace_bytes - graph->padding()) {
                plans_[pass] = {graph, rows};
                return rows;
            }
        }
        throw CudnnRefusal(refusal);
    }

    void run(Pass pass, const Tensors& t, void* workspace) override {
        const Plan& plan = plans_.at(pass);
        for (int64_t b = 0; b < (pass.packed ? 1 : pass.B); b += plan.rows) {
            const int64_t H = pass.H, all = H + 2 * pass.K, values = H + pass.K;
            const auto at = [&](const void* tensor, int64_t heads, int64_t first_head) -> void* {
                return static_cast<uint16_t*>(const_cast<void*>(tensor)) + (b * pass.T * heads + first_head) * pass.D;
            };
            // The frontend adds short-lived pointers of its own to the map, so each call needs a new one.
            std::unordered_map<int64_t, void*> pointers{
                {Q, at(t.qkv, all, 0)}, {K, at(t.qkv, all, H)}, {V, at(t.qkv, all, values)}, {Y, at(t.y, H, 0)}};
            pointers[Lse] = t.lse + b * H * pass.T;
            if (pass.backward) {
                pointers.insert({{DY, at(t.dy, H, 0)},
                                 {DQ, at(t.dqkv, all, 0)},
                                 {DK, at(t.dqkv, all, H)},
                                 {DV, at(t.dqkv, all, values)}});
            }
            if (pass.packed) {
                pointers.insert({{QkvOffsets, t.documents->in_qkv},
                                 {YOffsets, t.documents->in_y},
                                 {LseOffsets, t.documents->in_lse},
                                 {QueryCounts, t.documents->lengths},
                                 {KeyCounts, t.documents->lengths}});
            }
            check(plan.graph->execute(handle_.get(), pointers, static_cast<char*>(workspace) + plan.graph->padding()),
                  "cuDNN's plan does not run");
        }
    }

    std::string describe() const override {
        const size_t version = cudnnGetVersion();
        return "cuDNN " + std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100);
    }

private:
    struct Plan {
        std::shared_ptr<Graph> graph;
        int64_t rows = 0;  // the sequences in one execution
    };

    int major_;
    std::unique_ptr<cudnnContext, cudnnStatus_t (*)(cudnnHandle_t)> handle_{nullptr, cudnnDestroy};
    std::shared_ptr<fe::DeviceProperties> described_gpu_;
    std::map<Pass, Plan> plans_;
};

}  // namespace

int64_t CudnnAttention::workspace_allowance(Pass pass) {
    if (!pass.backward) return 0;
    pass.B = rows_within(pass, 2048 * kMiB);
    return workspace_estimate(pass);
}

std::unique_ptr<CudnnAttention> CudnnAttention::start(cudaStream_t stream, int major, const std::string& description) {
    return std::make_unique<PlannedAttention>(stream, major, description);
}

}  // namespace llmc
