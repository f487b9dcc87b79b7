// The keys and values of the tokens so far, so that generating a token need not compute them again.
#pragma once
#include "llmc/base/tensor.h"
#include "llmc/params/shape.h"

namespace llmc {

class KvCache {
public:
    KvCache(Arena& arena, const ModelShape& shape, DType dtype, int64_t sequences, int64_t window)
        : shape_{sequences, window, 2 * shape.key_heads() * shape.head_size()},
          memory_(arena.take<std::byte>(shape.layers, sequences * window * shape_[2] * size_of(dtype))) {}

    int64_t layers() const { return memory_.shape[0]; }

    // (sequences, window, a token's keys and then its values)
    template <class T>
    Tensor<T, 3> of_layer(int64_t layer) const {
        return {reinterpret_cast<T*>(memory_.slice(layer, 1).data), shape_};
    }

private:
    std::array<int64_t, 3> shape_;
    Tensor<std::byte, 2> memory_;
};

}  // namespace llmc
