// Plans a run's memory, and settles the choices that its flags leave open.
#include <algorithm>

#include "llmc/train/run_config.h"

namespace llmc {
namespace {

// Larger micro-batches are no faster, and only take memory.
constexpr int64_t kMostChosenTokens = 65536, kMostChosenHostTokens = 2048;

OpenChoices open_choices(const RunConfig& run) {
    const Options& o = run.options;
    const int64_t most_tokens = std::max(run.shape.T, Device::is_host() ? kMostChosenHostTokens : kMostChosenTokens);
    OpenChoices open{!o.batch && o.total_batch > 0 ? most_tokens : 0, !o.recompute, !o.batch && o.total_batch < 0};
    open.lean = o.state == StateKind::Auto && !o.master_weights.has_value();
    open.offload = o.offload == OffloadKind::Auto;
    open.zero_stage = !o.zero_stage;
    return open;
}

RunShape choose_shape(const RunConfig& run, const MemoryBudget& budget, const OpenChoices& open) {
    const int64_t sequences = run.sequences_per_rank();
    RunShape wanted = run.shape;
    wanted.B = evened_batch(sequences, run.shape.B);
    if (run.options.batch && wanted.B != run.shape.B) {
        notice(
            "-b {} does not divide a rank's {} sequences a step, so micro-batches have {}; only -d changes a step's "
            "tokens",
            run.shape.B, sequences, wanted.B);
    }
    const RunRecord* record = run.resumed ? &run.resumed->state.record : nullptr;
    if (!record || record->chosen.ranks != run.group.size() || record->order.T != wanted.T ||
        record->order.tokens_per_step != run.tokens_per_step)
        return budget.choose(wanted, open);
    RunShape earlier = wanted;
    if (open.most_tokens > 0) earlier.B = evened_batch(sequences, record->chosen.B);
    if (open.recompute) earlier.recompute = Recompute(record->chosen.recompute);
    if (open.zero_stage) earlier.zero_stage = record->chosen.zero_stage;
    return budget.choose(wanted, open, earlier);
}

// A rank's share of the host. A sixteenth is left for the processes themselves and for the page cache.
int64_t host_memory_for_offload(const RunConfig& run) {
    const auto stated = int64_t(run.options.host_memory * kGiB);
    int64_t bytes = run.options.dry_run && stated > 0 ? stated : available_host_memory();
    if (stated > 0) bytes = std::min(bytes, stated);
    return std::max<int64_t>(bytes / 16 * 15 / run.placement.ranks_on_host, 1);
}

void explain_choices(const RunConfig& run, const RunShape& asked, const Planner& planner, int64_t available) {
    const RunShape& shape = run.shape;
    const auto least_with = [&](StateFormat format) {
        RunShape least = shape.with(1, Recompute::Blocks);
        least.state = format;
        return planner(least);
    };
    if (shape.zero_stage != asked.zero_stage)
        notice("using -z {}: the ranks must share the state to fit", shape.zero_stage);
    if (shape.state.is_lean() && !asked.state.is_lean()) {
        const MemoryPlan full = least_with({asked.state.master, asked.state.dtype, shape.state.offload});
        if (full.total() > available)
            notice("using --state lean: full state needs at least {}, and {} is free", format_bytes(full.total()),
                   format_bytes(available));
        else
            notice("using --state lean: full state needs {} of host memory", format_bytes(full.host));
    }
    if (shape.state.offload == Offload::None) return;
    // The state goes up and down once. Gradients come down after each micro-batch, and go up for the next or the
    // update.
    const int64_t state = HostState::bytes(run.sharding.most_state_elements(), 0, shape.state);
    const int64_t traffic = state + (run.memory.host - state) * ceil_div(run.sequences_per_rank(), shape.B);
    notice("using --offload {}: {} lies in host memory, and a step moves {} each way{}", name_of(shape.state.offload),
           format_bytes(run.memory.host), format_bytes(traffic), run.group.size() > 1 ? " on each rank" : "");
}

}  // namespace

void RunConfig::fit_memory(int64_t free_bytes, bool shares_host_memory) {
    const std::unique_ptr<Network> network = story.network(without_adapters(layout.shape()));
    const Planner planner = [&](const RunShape& tried) {
        sharding.set_stage(tried.zero_stage);
        return Replica::plan(*network, sharding, tried, options);
    };
    const int64_t own = Device::is_host() ? free_bytes / placement.ranks_on_host : free_bytes;
    MemoryLimits limits;
    limits.device = group.min(options.device_memory == 0 ? own : std::min(int64_t(options.device_memory * kGiB), own));
    limits.host = group.min(Device::is_host() || shares_host_memory ? 0 : host_memory_for_offload(*this));
    limits.ranks = group.size();
    if (precision == DType::BF16)
        limits.lean_flags = options.master_weights == true ? "--state lean -w 0" : "--state lean";

    shape.zero_stage = sharding.stage();
    if (options.offload > OffloadKind::None) {
        if (limits.host > 0)
            shape.state.offload = options.offload == OffloadKind::All ? Offload::All : Offload::Optimizer;
        if (limits.host == 0) notice("--offload does nothing here, because this device works in the host's memory");
    }
    const RunShape asked = shape;
    const OpenChoices open = open_choices(*this);
    const MemoryBudget budget(planner, limits, options.total_batch > 0 || resumed ? sequences_per_rank() : 0);
    if (shape.trains) shape = choose_shape(*this, budget, open);
    if (options.dry_run) say("{}", budget.report(shape, open));
    budget.require(shape);
    memory = planner(shape);  // which leaves the sharding at the chosen stage
    explain_choices(*this, asked, planner, limits.device);
}

}  // namespace llmc
