// The rows of a batch that the output layer must run on.
#pragma once
#include "llmc/data/loader.h"

namespace llmc {

struct TargetRows {
    static constexpr int32_t kNone = -1;

    explicit TargetRows(const Batch& batch) {
        constexpr int64_t kMultiple = 64;  // the matrix library plans each size once, so there should be few
        if (!batch.masked) return;
        for (const int32_t target : batch.targets) {
            places.push_back(target == Batch::kNoTarget ? kNone : int32_t(rows.size()));
            if (target == Batch::kNoTarget) continue;
            rows.push_back(int32_t(places.size() - 1));
            targets.push_back(target);
        }
        const auto count = size_t(round_up(std::max<int64_t>(int64_t(rows.size()), 1), kMultiple));
        gathers = count < places.size();
        rows.resize(count, kNone);
        targets.resize(count, Batch::kNoTarget);
    }

    // From a value for each of those rows to one for each of the batch's, which is 0 where there is no target.
    std::vector<float> spread(std::vector<float> values) const {
        if (!gathers) return values;
        std::vector<float> all;
        all.reserve(places.size());
        for (const int32_t place : places) all.push_back(place == kNone ? 0 : values[place]);
        return all;
    }

    // The other way, with 0 for the padding.
    std::vector<float> gather(std::vector<float> all) const {
        if (!gathers) return all;
        std::vector<float> values;
        values.reserve(rows.size());
        for (const int32_t row : rows) values.push_back(row == kNone ? 0 : all[row]);
        return values;
    }

    bool gathers = false;                // false if all rows are needed; the lists then mean nothing
    std::vector<int32_t> rows, targets;  // those with a target, and then padding
    std::vector<int32_t> places;         // of each of the batch's rows among them
};

}  // namespace llmc
