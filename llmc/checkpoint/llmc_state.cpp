// llm.c's state file: a header, m, v, perhaps the master weights, and then its loader's shuffles.
// Those are not read, since the same flags give the same order again.
#include "llmc/checkpoint/state_file.h"

namespace llmc {
namespace {

enum Word { Version = 1, Ranks, Rank, HasMaster, Shuffles, Step = 10 };
constexpr int64_t kGeneratorBytes = 2520;

// Where a list that opens with its 64-bit length ends. Past the file's end if it is not all there.
int64_t skip_list(const File& file, int64_t offset) {
    uint64_t length = 0;
    if (offset + int64_t{sizeof length} <= file.size()) file.read_at(offset, &length, sizeof length);
    return offset + int64_t{sizeof length} + int64_t(std::min<uint64_t>(length, INT32_MAX) * sizeof(int32_t));
}

}  // namespace

StateFile read_llmc_state(File file, const GPT2Config& config) {
    const BinHeader header = read_header(file, Magic::LlmcState, "restore it from a copy");
    if (header[Version] != 1 || header[Ranks] < 1 || header[Step] < 0) {
        fail("'%s' has an unusable header (version %d, %d ranks, step %d); restore it from a copy", file.path().c_str(),
             header[Version], header[Ranks], header[Step]);
    }
    if (header[Ranks] > 1) {
        throw NewerFormat(
            strprintf("'%s' is from an llm.c run on %d ranks, and this version reads those of one; start a "
                      "new run from its model file with -e",
                      file.path().c_str(), header[Ranks]));
    }
    StateFile state;
    state.config = config;
    state.record.step = header[Step];
    state.record.evaluated = true;

    const auto reader = std::make_shared<BlockReader>(std::move(file));
    StoredRange range{reader, kHeaderBytes, DType::FP32, 0, ParameterLayout(config).parameter_count(), {}};
    for (const char* name : {kFirstMoments, kSecondMoments, header[HasMaster] ? kMasterWeights : nullptr}) {
        if (!name) continue;
        state.arrays[name] = {range};
        range.offset += range.bytes();
    }
    const File& opened = reader->file();
    check_file_size(
        opened, header[Shuffles] ? skip_list(opened, skip_list(opened, range.offset)) + kGeneratorBytes : range.offset);
    return state;
}

}  // namespace llmc
