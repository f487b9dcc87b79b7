// Gets the arrays that a run starts with.
#include "llmc/train/run_config.h"

namespace llmc {
namespace {

std::unique_ptr<HostState> restore_offloaded_state(Comm& comm, const RunConfig& run) {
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

ModelState restore_state(Comm& comm, const RunConfig& run) {
    const Checkpoint& from = *run.resumed;
    ModelState state;
    state.weights = run.story.load(comm, run.sharding, from.working_weights(run.precision), run.precision, run.transfer,
                                   "loading the weights", false);
    if (run.shape.state.offload != Offload::None) {
        state.offloaded = restore_offloaded_state(comm, run);
        return state;
    }
    const auto load = [&](const StoredArray& stored, DType dtype, const char* what) {
        const TransferSettings streamed{Staging::Stream};  // it overlaps reading with uploading
        return run.story.load(comm, run.sharding, stored, dtype, streamed, what, run.sharding.stage() > 0);
    };
    state.m = load(from.state.arrays.at(kFirstMoments), run.shape.state.dtype, "loading the first moments");
    state.v = load(from.state.arrays.at(kSecondMoments), run.shape.state.dtype, "loading the second moments");
    if (run.shape.state.master && from.exact_weights()[0].dtype == DType::FP32)
        state.master = load(from.exact_weights(), DType::FP32, "loading the master weights");
    return state;
}

DeviceBuffer weights_of(Comm& comm, const RunConfig& run, const Sharding& sharding, const StoredArray& stored) {
    if (stored.empty()) return run.story.draw(comm, sharding.layout(), run.seed, run.precision, run.transfer);
    return run.story.load(comm, sharding, stored, run.precision, run.transfer, "loading the weights", false);
}

}  // namespace

ModelState build_state(Comm& comm, const RunConfig& run) {
    const std::optional<StoredModel>& base = run.start.base;
    ModelState state;
    if (run.resumed) {
        state = restore_state(comm, run);
    } else if (base && !run.file) {
        state.weights = draw_adapters(comm.device(), run.layout, run.seed, run.precision);
    } else {
        state.weights = weights_of(comm, run, run.sharding, run.file ? run.file->weights : StoredArray());
    }
    if (!base) return state;
    try {
        state.frozen = weights_of(comm, run, Sharding(base->layout, run.group.world()), base->weights);
    } catch (const DamagedFile& damage) {
        fail("{}", damage.what());  // no older checkpoint would mend this
    }
    return state;
}

}  // namespace llmc
