// The part of cuDNN and its frontend that llmc/cuda uses. Names and signatures are NVIDIA's.
#pragma once
#include <cuda_runtime.h>

#include <array>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

enum cudnnStatus_t { CUDNN_STATUS_SUCCESS };
struct cudnnContext {
    cudaStream_t stream = nullptr;
};
using cudnnHandle_t = cudnnContext*;

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle);
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle);
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream);
inline const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return "success"; }
size_t cudnnGetVersion();

namespace cudnn_frontend {

enum class DataType_t { BFLOAT16, FLOAT, INT32, INT64 };
enum class HeurMode_t { A };

struct error_t {
    std::string message;

    bool is_bad() const { return !message.empty(); }
    std::string get_message() const { return message; }
};

struct DeviceProperties {
    error_t deserialize(const std::vector<uint8_t>& /*json*/) { return {"the emulator plans for no other GPU"}; }
};

namespace graph {

#define EMULATED_SETTER(name, ...)               \
    __VA_ARGS__ name{};                          \
    auto& set_##name(const __VA_ARGS__& value) { \
        name = value;                            \
        return *this;                            \
    }

struct Tensor_attributes {
    EMULATED_SETTER(uid, int64_t)
    EMULATED_SETTER(dim, std::vector<int64_t>)
    EMULATED_SETTER(stride, std::vector<int64_t>)
    EMULATED_SETTER(data_type, DataType_t)
    EMULATED_SETTER(output, bool)
    EMULATED_SETTER(ragged_offset, std::shared_ptr<Tensor_attributes>)
};

struct SDPA_attributes {
    EMULATED_SETTER(generate_stats, bool)
    EMULATED_SETTER(causal_mask, bool)
    EMULATED_SETTER(padding_mask, bool)
    EMULATED_SETTER(seq_len_q, std::shared_ptr<Tensor_attributes>)
    EMULATED_SETTER(seq_len_kv, std::shared_ptr<Tensor_attributes>)
    EMULATED_SETTER(attn_scale, float)
    EMULATED_SETTER(deterministic_algorithm, bool)
};
using SDPA_backward_attributes = SDPA_attributes;

class Graph {
public:
    using Tensor = std::shared_ptr<Tensor_attributes>;

    EMULATED_SETTER(io_data_type, DataType_t)
    EMULATED_SETTER(intermediate_data_type, DataType_t)
    EMULATED_SETTER(compute_data_type, DataType_t)
    EMULATED_SETTER(device_properties, std::shared_ptr<const DeviceProperties>)

    Tensor tensor(const Tensor_attributes& attributes) { return std::make_shared<Tensor_attributes>(attributes); }
    std::array<Tensor, 2> sdpa(const Tensor& q, const Tensor& k, const Tensor& v, const SDPA_attributes& attributes);
    std::array<Tensor, 3> sdpa_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
                                        const Tensor& dy, const Tensor& lse, const SDPA_attributes& attributes);

    error_t build(cudnnHandle_t handle, const std::vector<HeurMode_t>& modes);
    int64_t get_workspace_size() const;
    error_t execute(cudnnHandle_t handle, std::unordered_map<int64_t, void*>& pointers, void* workspace) const;

protected:
    int64_t get_fe_workspace_size_subtree() const;

private:
    std::vector<Tensor> tensors_;  // q, k, v, y, lse; for the backward pass also dy, dq, dk, dv
    SDPA_attributes attributes_;
};

}  // namespace graph
}  // namespace cudnn_frontend
