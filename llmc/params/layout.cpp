#include "llmc/params/layout.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "llmc/base/error.h"
#include "llmc/random/normal.h"

namespace llmc {
namespace {

// Every tensor starts on a 256-byte boundary in either precision. The kernels read rows 8 elements at a time, and the
// rows of a padded tensor, such as the vocabulary's, are the length of another tensor's rows.
constexpr int64_t kTensorAlignment = 128, kRowAlignment = 8;

}  // namespace

std::string ParameterTensor::name() const {
    std::string text = spec.name;
    return layer < 0 ? text : text.replace(text.find('*'), 1, std::to_string(layer));
}

ParameterLayout::ParameterLayout(const ModelShape& shape, const std::vector<TensorSpec>& table)
    : shape_(shape), places_(table.size()), layers_(shape.layers) {
    std::map<std::string_view, std::vector<size_t>> rows_named;
    int64_t offset = 0, draws = 0;
    // An untied head then lies beside the embedding, and does not swell the last layers' bucket of gradients.
    std::vector<size_t> order(table.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_partition(order.begin(), order.end(), [&](size_t row) {
        return table[row].shape[1] > 0 && table[row].name.find('*') == std::string::npos;
    });
    for (const size_t row : order) {
        const TensorSpec& spec = table[row];
        places_[row] = tensors_.size();
        std::vector<size_t>& same_name = rows_named[spec.name];
        const int64_t layer = spec.name.find('*') != std::string::npos ? int64_t(same_name.size()) : -1;
        const bool matrix = spec.shape[1] > 0;
        const int64_t rows = matrix ? spec.shape[0] : 1, columns = spec.shape[matrix ? 1 : 0];
        const int64_t drawn = spec.init.sigma == 0 ? 0 : (spec.used_rows > 0 ? spec.used_rows : rows) * columns;
        if (columns % kRowAlignment != 0 || (drawn > 0 && drawn < kNormalBlock) ||
            int64_t(same_name.size()) == (layer < 0 ? 1 : shape.layers)) {
            fail(
                "the parameter table's {} is {} x {}; a tensor needs a name of its own, with a * in a layer, columns "
                "in multiples of {}, and at least {} values if they are random",
                spec.name, rows, columns, kRowAlignment, kNormalBlock);
        }
        const int64_t device_rows = spec.used_rows > 0 ? round_up(rows, kRowAlignment) : rows;
        const int64_t end = offset + round_up(device_rows * columns, kTensorAlignment);
        same_name.push_back(tensors_.size());
        tensors_.push_back({spec,
                            layer,
                            device_rows,
                            columns,
                            {offset, offset + rows * columns},
                            {offset, offset + drawn},
                            end,
                            0,
                            draws});
        if (layer >= 0) layers_[layer] = {layers_[layer].size() > 0 ? layers_[layer].begin : offset, end};
        offset = end;
        draws += draws_for_normals(drawn);
    }
    for (const ParameterTensor& first : tensors_) {
        if (first.layer > 0) continue;
        for (const size_t i : rows_named[first.spec.name]) {
            file_order_.push_back(i);
            tensors_[i].first_index = parameter_count_;
            tensors_[i].kind = tensor_kinds_;
            parameter_count_ += tensors_[i].values.size();
        }
        tensor_kinds_++;
    }
}

const ParameterTensor& ParameterLayout::tensor_at(int64_t offset) const {
    return *std::partition_point(tensors_.begin(), tensors_.end(),
                                 [&](const auto& t) { return t.padded_end <= offset; });
}

int64_t ParameterLayout::index_of(int64_t offset) const {
    const ParameterTensor& tensor = tensor_at(offset);
    return tensor.first_index + offset - tensor.values.begin;
}

int64_t ParameterLayout::draws_before(int64_t offset) const {
    const ParameterTensor& tensor = tensor_at(offset);
    return tensor.first_draw + offset - tensor.values.begin;
}

std::string ParameterLayout::name_at_index(int64_t index) const {
    const ParameterTensor& tensor = tensor_at(pieces_at_indices({index, index + 1})[0].begin);
    return fmt::format("{}[{}]", tensor.name(), index - tensor.first_index);
}

std::vector<TensorPart> ParameterLayout::parts() const {
    std::vector<TensorPart> parts;
    for (const size_t i : file_order_) {
        const TensorSpec& spec = tensors_[i].spec;
        const std::string name = tensors_[i].name();
        const size_t open = name.find('{'), close = name.find('}');
        size_t word = open + 1;
        int64_t index = tensors_[i].first_index;
        for (const int64_t rows :
             spec.parts[0] > 0 ? spec.parts : Parts{spec.used_rows > 0 ? spec.used_rows : spec.shape[0]}) {
            if (rows == 0) break;
            TensorPart& part = parts.emplace_back(
                TensorPart{name, {rows}, {index, index + rows * std::max<int64_t>(spec.shape[1], 1)}});
            if (spec.shape[1] > 0) part.shape.push_back(spec.shape[1]);
            index = part.indices.end;
            if (open == std::string::npos) continue;
            const size_t end = name.find_first_of(",}", word);
            part.name.replace(open, close + 1 - open, name, word, end - word);
            word = end + 1;
        }
    }
    return parts;
}

std::string ParameterLayout::table_text() const {
    std::string text;
    for (const TensorPart& part : parts()) {
        text += part.name + " " + std::to_string(part.indices.begin);
        for (const int64_t extent : part.shape) text += " " + std::to_string(extent);
        text += "\n";
    }
    return text;
}

std::vector<Range> ParameterLayout::pieces(const Range& range) const {
    std::vector<Range> found;
    for (int64_t at = range.begin; at < range.end; at = tensor_at(at).padded_end) {
        if (const Range piece = range.intersect(tensor_at(at).values); piece.size() > 0) found.push_back(piece);
    }
    return found;
}

std::vector<Range> ParameterLayout::pieces_at_indices(const Range& indices) const {
    auto next = std::partition_point(file_order_.begin(), file_order_.end(), [&](size_t i) {
        return tensors_[i].first_index + tensors_[i].values.size() <= indices.begin;
    });
    std::vector<Range> found;
    for (int64_t index = indices.begin; index < indices.end; index += found.back().size()) {
        const ParameterTensor& tensor = tensors_[*next++];
        const int64_t shift = tensor.values.begin - tensor.first_index;
        found.push_back(tensor.values.intersect({index + shift, indices.end + shift}));
    }
    return found;
}

std::vector<Range> ParameterLayout::pieces_outside_layers(int64_t size) const {
    std::vector<Range> found;
    for (const ParameterTensor& tensor : tensors_) {
        if (tensor.layer >= 0) continue;
        // The random part is cut on its own, because fill_normal must be given its last 16 values in one call.
        for (const Range& part : {tensor.drawn, Range{tensor.drawn.end, tensor.values.end}}) {
            for (const Range& piece : cut(part, size)) found.push_back(piece);
        }
    }
    return found;
}

std::vector<Range> cut(const Range& range, int64_t size) {
    std::vector<Range> parts;
    for (int64_t at = range.begin; at < range.end; at = parts.back().end)
        parts.push_back({at, range.end - at < size + kNormalBlock ? range.end : at + size});
    return parts;
}

}  // namespace llmc
