// The memory of one pass. Most of it has a row for each token, so what one batch takes tells what any takes.
#pragma once
#include <algorithm>
#include <utility>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/base/tensor.h"

namespace llmc {

struct Buffer {
    std::byte* data = nullptr;  // null also where memory is only counted
    int64_t row_bytes = 0;
    bool borrowed = false;

    explicit operator bool() const { return row_bytes > 0; }
};

class PassMemory {
public:
    PassMemory(Span<std::byte> block, int64_t rows) : arena_(block.data), block_(block), rows_(rows) {}

    // These two last until the pass ends.
    Buffer keep(int64_t row_bytes) {
        row_sizes_.push_back(row_bytes);
        return {take(rows_ * row_bytes), row_bytes};
    }
    template <class T>
    T* keep_values(int64_t count) {
        fixed_bytes_ += round_up(count * int64_t{sizeof(T)}, Arena::kAlignment);
        return reinterpret_cast<T*>(take(count * int64_t{sizeof(T)}));
    }

    // The smallest free buffer that is large enough, or else a new one.
    Buffer borrow(int64_t row_bytes) {
        const auto found = first_with(row_bytes);
        Buffer buffer = found == free_.end() ? keep(row_bytes) : *found;
        if (found != free_.end()) free_.erase(found);
        buffer.borrowed = true;
        return buffer;
    }

    void give_back(Buffer& buffer) {
        if (buffer) free_.insert(first_with(buffer.row_bytes), buffer);
        buffer = {};
    }

    int64_t bytes_for(int64_t rows) const {
        int64_t bytes = fixed_bytes_;
        for (const int64_t row_bytes : row_sizes_) bytes += round_up(rows * row_bytes, Arena::kAlignment);
        return bytes;
    }

    // For memory that the caller plans by itself.
    std::byte* take(int64_t bytes) {
        std::byte* data = arena_.take<std::byte>(bytes).data;
        if (!block_.data || arena_.used() <= block_.size()) return data;
        fail("a pass over {} tokens needs more than the {} bytes that were planned for activations; lower -b", rows_,
             block_.size());
    }

private:
    std::vector<Buffer>::iterator first_with(int64_t row_bytes) {
        return std::partition_point(free_.begin(), free_.end(),
                                    [&](const Buffer& b) { return b.row_bytes < row_bytes; });
    }

    Arena arena_;
    Span<std::byte> block_;
    int64_t rows_, fixed_bytes_ = 0;
    std::vector<int64_t> row_sizes_;
    std::vector<Buffer> free_;  // by size
};

}  // namespace llmc
