// Which of a checkpoint's arrays a resumed run loads, and where they go.
#include "llmc/train/run_config.h"

namespace llmc {

std::vector<StateArray> arrays_to_restore(const RunConfig& run, ModelState& state) {
    const Checkpoint& from = *run.resumed;
    const TransferSettings streamed{Staging::Stream};  // it overlaps reading with uploading
    const DType dtype = run.shape.state.dtype;
    const bool sharded = run.sharding.stage() > 0;
    std::vector<StateArray> arrays{{&state.weights, &from.working_weights(run.precision), run.precision, run.transfer,
                                    "loading the weights", false}};
    if (run.shape.state.offload != Offload::None) return arrays;
    arrays.push_back(
        {&state.m, &from.state.arrays.at(kFirstMoments), dtype, streamed, "loading the first moments", sharded});
    arrays.push_back(
        {&state.v, &from.state.arrays.at(kSecondMoments), dtype, streamed, "loading the second moments", sharded});
    if (run.shape.state.master && from.exact_weights()[0].dtype == DType::FP32)
        arrays.push_back(
            {&state.master, &from.exact_weights(), DType::FP32, streamed, "loading the master weights", sharded});
    return arrays;
}

std::unique_ptr<HostState> restore_offloaded_state(Comm& comm, const RunConfig& run) {
    if (run.shape.state.offload == Offload::None) return nullptr;
    auto host = std::make_unique<HostState>(comm.device(), run.sharding, run.shape.state);
    run.group.share_errors<DamagedFile>([&] {
        // With -z 0 a rank holds more than it owns, and so needs the other ranks' files too.
        const Checkpoint from = run.sharding.stage() == 0 && !run.group.is_root() ? run.resumed->whole() : *run.resumed;
        const auto read = [&](const Array& into, const StoredArray& stored, const char* what) {
            read_stored(into, run.layout, run.sharding.state(), stored, what);
        };
        read(host->m, from.state.arrays.at(kFirstMoments), "loading the first moments");
        read(host->v, from.state.arrays.at(kSecondMoments), "loading the second moments");
        host->master_is_loaded = run.shape.state.master && from.exact_weights()[0].dtype == DType::FP32;
        if (host->master_is_loaded) read(host->master, from.exact_weights(), "loading the master weights");
    });
    return host;
}

}  // namespace llmc
