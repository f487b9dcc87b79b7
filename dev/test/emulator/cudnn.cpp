// cuDNN's attention as plain loops over the dimensions and strides that it is given. It refuses
// unless EMULATED_CUDNN says otherwise, so that our own kernels run by default:
//   works            it plans and runs
//   hungry           its workspace holds one sequence only
//   breaks           its backward pass plans, then fails
//   wrong-forward    the last head of the last sequence (the first, if they are ragged) forgets to scale its scores
//   wrong-backward   that head's dQ is left as zeros
// EMULATED_CUDNN_VERSION is as in 91900.
#include <cudnn_frontend.h>

#include "dev/test/emulator/emulator.h"
#include "llmc/base/numeric.h"

size_t cudnnGetVersion() { return emulator::number_setting("CUDNN_VERSION", 91900); }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
    if (!emulator::take_memory("CUDNN_MIB")) emulator::misuse("cuDNN finds no memory to start in");
    *handle = new cudnnContext;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
    emulator::return_memory("CUDNN_MIB");
    delete handle;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

namespace cudnn_frontend::graph {
namespace {

using llmc::bf16;
enum Role { Q, K, V, Y, Lse, DY, DQ, DK, DV };

struct Bound {
    Tensor_attributes tensor;
    void* data;
    const int64_t* offsets;  // of each sequence, if the tensor is ragged
};

// One head of one sequence.
struct Head {
    const std::vector<Bound>& tensors;
    int64_t b, h, T, D;
    float scale;

    template <class E>
    E& at(Role role, int64_t t, int64_t d) const {
        const std::vector<int64_t>& stride = tensors[role].tensor.stride;
        const int64_t first = tensors[role].offsets ? tensors[role].offsets[b] : b * stride[0];
        return static_cast<E*>(
            tensors[role].data)[first + h * tensors[role].tensor.dim[1] / tensors[Q].tensor.dim[1] * stride[1] +
                                t * stride[2] + d * stride[3]];
    }

    std::vector<float> read(Role role) const {
        std::vector<float> values(T * D);
        for (int64_t i = 0; i < T * D; i++) values[i] = to_float(at<bf16>(role, i / D, i % D));
        return values;
    }

    void write(Role role, const std::vector<float>& values) const {
        for (int64_t i = 0; i < T * D; i++) at<bf16>(role, i / D, i % D) = llmc::round_to<bf16>(values[i]);
    }

    float dot(const std::vector<float>& x, int64_t i, const std::vector<float>& y, int64_t j) const {
        float sum = 0;
        for (int64_t d = 0; d < D; d++) sum += x[i * D + d] * y[j * D + d];
        return sum;
    }

    void add(std::vector<float>& x, int64_t i, float weight, const std::vector<float>& y, int64_t j) const {
        for (int64_t d = 0; d < D; d++) x[i * D + d] += weight * y[j * D + d];
    }

    void forward() const {
        const auto q = read(Q), k = read(K), v = read(V);
        std::vector<float> y(T * D);
        for (int64_t i = 0; i < T; i++) {
            double sum = 0;
            for (int64_t j = 0; j <= i; j++) sum += std::exp(double(scale * dot(q, i, k, j)));
            const float lse = at<float>(Lse, i, 0) = float(std::log(sum));
            for (int64_t j = 0; j <= i; j++) add(y, i, expf(scale * dot(q, i, k, j) - lse), v, j);
        }
        write(Y, y);
    }

    // dk and dv are the sums over the earlier query heads of this key head.
    void backward(std::vector<float>& dk, std::vector<float>& dv) const {
        const auto q = read(Q), k = read(K), v = read(V), y = read(Y), dy = read(DY);
        std::vector<float> dq(T * D);
        for (int64_t i = 0; i < T; i++) {
            const float delta = dot(dy, i, y, i);
            for (int64_t j = 0; j <= i; j++) {
                const float p = expf(scale * dot(q, i, k, j) - at<float>(Lse, i, 0));
                const float ds = p * (dot(dy, i, v, j) - delta) * scale;
                add(dq, i, ds, k, j);
                add(dk, j, ds, q, i);
                add(dv, j, p, dy, i);
            }
        }
        write(DQ, dq);
        write(DK, dk);
        write(DV, dv);
    }
};

std::string behaviour() { return emulator::setting("CUDNN", ""); }

}  // namespace

std::array<Graph::Tensor, 2> Graph::sdpa(const Tensor& q, const Tensor& k, const Tensor& v,
                                         const SDPA_attributes& attributes) {
    tensors_ = {q, k, v, tensor({}), tensor({})};
    attributes_ = attributes;
    return {tensors_[Y], tensors_[Lse]};
}

std::array<Graph::Tensor, 3> Graph::sdpa_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
                                                  const Tensor& dy, const Tensor& lse,
                                                  const SDPA_attributes& attributes) {
    tensors_ = {q, k, v, y, lse, dy, tensor({}), tensor({}), tensor({})};
    attributes_ = attributes;
    return {tensors_[DQ], tensors_[DK], tensors_[DV]};
}

error_t Graph::build(cudnnHandle_t /*handle*/, const std::vector<HeurMode_t>& /*modes*/) {
    const bool backward = tensors_.size() > DY;
    if (!attributes_.causal_mask || !(backward ? attributes_.deterministic_algorithm : attributes_.generate_stats)) {
        emulator::misuse("attention that is not causal, not deterministic, or without statistics");
    }
    return {behaviour().empty() ? "no engine in the emulator" : ""};
}

int64_t Graph::get_workspace_size() const {
    return behaviour() == "hungry" && tensors_[Q]->dim[0] > 1 ? INT64_MAX : get_fe_workspace_size_subtree() + 256;
}

// As the real frontend's backward pass has it: a float for each query, and for older libraries the sequences' lengths.
int64_t Graph::get_fe_workspace_size_subtree() const {
    const std::vector<int64_t>& dim = tensors_[Q]->dim;
    if (tensors_.size() <= DY) return 0;
    return 4 * dim[0] * dim[1] * dim[2] + (dim[2] % 128 != 0 && cudnnGetVersion() <= 91500 ? 8 * dim[0] : 0);
}

error_t Graph::execute(cudnnHandle_t handle, std::unordered_map<int64_t, void*>& pointers, void* workspace) const {
    if (behaviour() == "breaks" && tensors_.size() > DY) return {"execution failed"};
    if (pointers.size() != tensors_.size() + (attributes_.padding_mask ? 5 : 0))
        emulator::misuse("a map of pointers that has served before");
    emulator::require_device_memory(workspace, get_workspace_size());
    const auto column = [&](const Tensor& tensor, DataType_t type, int64_t entries) -> void* {
        if (bool(tensor) != attributes_.padding_mask) emulator::misuse("a graph that is only partly ragged");
        if (!tensor) return nullptr;
        void* data = pointers.at(tensor->uid);
        if (tensor->data_type != type || tensor->dim[0] != entries || reinterpret_cast<uintptr_t>(data) % 16 != 0)
            emulator::misuse("offsets or lengths of the wrong type, count or alignment");
        emulator::require_device_memory(data, entries * (type == DataType_t::INT64 ? 8 : 4));
        return data;
    };
    const int64_t B = tensors_[Q]->dim[0];
    const auto* lengths = static_cast<const int32_t*>(column(attributes_.seq_len_q, DataType_t::INT32, B));
    if (lengths != column(attributes_.seq_len_kv, DataType_t::INT32, B)) emulator::misuse("other keys than queries");
    std::vector<Bound> bound;
    for (const Tensor& tensor : tensors_) {
        const auto* offsets = static_cast<const int64_t*>(column(tensor->ragged_offset, DataType_t::INT64, B + 1));
        bound.push_back({*tensor, pointers.at(tensor->uid), offsets});
    }
    const auto address = reinterpret_cast<uintptr_t>(workspace);
    if (address % 16 != 0 || (address + get_fe_workspace_size_subtree()) % 256 != 0)
        emulator::misuse("a misaligned workspace");
    for (const Bound& tensor : bound) {
        if (reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) emulator::misuse("a misaligned tensor");
    }
    pointers[-1] = nullptr;  // as the real frontend adds entries of its own
    emulator::queue(handle->stream, [bound, lengths, scale = attributes_.attn_scale] {
        const std::vector<int64_t>& dim = bound[Q].tensor.dim;
        std::vector<float> dk, dv;
        for (int64_t i = 0; i < dim[0] * dim[1]; i++) {
            const bool backward = bound.size() > DY;
            const int64_t T = lengths ? lengths[i / dim[1]] : dim[2];
            if (T > dim[2]) emulator::misuse("a sequence that is longer than was planned for");
            const bool wrong = i == (lengths ? 1 : dim[0]) * dim[1] - 1 &&
                               behaviour() == (backward ? "wrong-backward" : "wrong-forward");
            const Head head{bound, i / dim[1], i % dim[1], T, dim[3], wrong && !backward ? 1 : scale};
            if (i % (dim[1] / bound[K].tensor.dim[1]) == 0) dk = dv = std::vector<float>(T * dim[3]);
            backward ? head.backward(dk, dv) : head.forward();
            if (wrong && backward) head.write(DQ, std::vector<float>(T * dim[3]));
        }
    });
    return {};
}

}  // namespace cudnn_frontend::graph
