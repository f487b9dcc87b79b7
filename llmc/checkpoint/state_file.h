// One rank's training state: ours, which docs/formats.md specifies, or llm.c's.
#pragma once
#include <map>
#include <optional>
#include <string>

#include "llmc/checkpoint/record.h"
#include "llmc/params/model_file.h"
#include "llmc/params/sharding.h"

namespace llmc {

// The names of the arrays. "weights" is there only if the model file has another precision than the run.
constexpr const char *kFirstMoments = "m", *kSecondMoments = "v", *kMasterWeights = "master",
                     *kWorkingWeights = "weights";

// A good file from a later release. Going back to an older checkpoint would throw its work away.
struct NewerFormat : Error {
    using Error::Error;
};

struct StateFile {
    int64_t rank = 0, ranks = 1;
    ModelShape shape;
    RunRecord record;
    std::map<std::string, StoredArray> arrays;  // this rank's sections of each
    std::optional<ModelChecksums> model;        // in rank 0's file, unless that is llm.c's
    bool from_llmc = false;                     // then the record has its step and nothing else
    bool replicated = false;                    // every rank's file has the same arrays, as llm.c's do without ZeRO
};

// Each checks all but the arrays' content.
StateFile read_state(File file, const LayoutOf& layout_of);
StateFile read_llmc_state(File file, const ParameterLayout& layout);

struct NamedArray {
    const char* name;
    Array values;
    const RangeSet* held;
    Device* device;  // null for an array in host memory
};

// Writes what this rank owns, whole and durable or not at all.
void save_state(const std::string& path, const RunRecord& record, const std::optional<ModelChecksums>& model,
                const Sharding& sharding, const std::vector<NamedArray>& arrays, Progress& progress);

}  // namespace llmc
