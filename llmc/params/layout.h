// Where each parameter lies. All of it follows from the model's table of tensors.
//
// An element has two addresses. Its offset is its place on the device, where the tensors lie in the table's order, and
// so layer by layer; only the matrices outside the layers all come first. Its index is its place in a file, which has
// all the layers of one tensor before the next tensor. A Range is of offsets unless its name says otherwise.
#pragma once
#include <functional>
#include <string>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/base/tensor.h"
#include "llmc/params/shape.h"

namespace llmc {

struct Init {
    float sigma = 0;  // of a normal distribution around 0
    float value = 0;  // of every element that is not drawn from it

    static constexpr Init normal(float sigma) { return {sigma, 0}; }
    static constexpr Init constant(float value) { return {0, value}; }
};

// The rows of each of the tensors that one row of the table joins; the rest are 0.
using Parts = std::array<int64_t, 3>;

// One row of the table.
struct TensorSpec {
    std::string name;              // a "*" stands for the layer: the table has that row once for each
    std::array<int64_t, 2> shape;  // {rows, columns}, or {columns} for a vector
    Init init;
    bool decay;
    int64_t used_rows = 0;  // if given, the rows after these are padding, and stay zero
    Parts parts{};          // if given, the name lists theirs in braces, as in "{q,k,v}_proj"
};

// A tensor as other programs know it: without padding, and on its own.
struct TensorPart {
    std::string name;
    std::vector<int64_t> shape;
    Range indices;
};

struct ParameterTensor {
    TensorSpec spec;
    int64_t layer;                    // -1 outside the layers
    int64_t rows, columns;            // on the device, which may have more rows of padding than a file
    Range values, drawn;              // what a file holds of it, and the part of that which starts out random
    int64_t padded_end;               // zeros follow the values up to here, where the next tensor begins
    int64_t first_index, first_draw;  // in a file, and in the stream of random numbers
    int64_t kind = 0;  // the number of its name, in the order of a file: the layers' tensors of one name share it

    // These are the weights that Muon and FP8 apply to.
    bool is_layer_matrix() const { return layer >= 0 && spec.shape[1] > 0; }

    template <int Rank>
    std::array<int64_t, Rank> shape() const {
        if constexpr (Rank == 1) return {rows * columns};
        if constexpr (Rank == 2) return {rows, columns};
    }
    std::string name() const;  // "h.3.mlp.c_fc.weight"
};

class ParameterLayout {
public:
    ParameterLayout(const ModelShape& shape, const std::vector<TensorSpec>& table);

    const ModelShape& shape() const { return shape_; }
    const std::vector<ParameterTensor>& tensors() const { return tensors_; }
    int64_t parameter_count() const { return parameter_count_; }  // elements in a file
    int64_t tensor_kinds() const { return tensor_kinds_; }
    Range all() const { return {0, tensors_.back().padded_end}; }
    Range layer(int64_t layer) const { return layers_[layer]; }

    const ParameterTensor& tensor_of_row(int64_t row) const { return tensors_[places_[row]]; }
    const ParameterTensor& tensor_at(int64_t offset) const;
    int64_t index_of(int64_t offset) const;
    int64_t draws_before(int64_t offset) const;      // that one thread would make on its way to this element
    std::string name_at_index(int64_t index) const;  // "h.3.mlp.c_fc.weight[17]"

    std::vector<TensorPart> parts() const;  // in the order of a file

    // A line for each of those: its name, its first index, and its shape.
    std::string table_text() const;

    // These return pieces: ranges that lie within one tensor's values.
    std::vector<Range> pieces(const Range& range) const;
    std::vector<Range> pieces_at_indices(const Range& indices) const;  // in the order of a file
    std::vector<Range> pieces_outside_layers(int64_t size) const;      // each of about that many elements

private:
    ModelShape shape_;
    std::vector<ParameterTensor> tensors_;
    std::vector<size_t> file_order_, places_;  // in tensors_: in the order of a file, and of the table
    std::vector<Range> layers_;
    int64_t parameter_count_ = 0, tensor_kinds_ = 0;
};

// The shape is sound, but not one that this program can compute.
struct OtherModel : Error {
    using Error::Error;
};

// Fills in the model's table for a shape, or throws OtherModel.
using LayoutOf = std::function<ParameterLayout(const ModelShape&)>;

// Cuts at multiples of `size` from the range's start. A remainder too short for fill_normal joins the part before it.
std::vector<Range> cut(const Range& range, int64_t size);

}  // namespace llmc
