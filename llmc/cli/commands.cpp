// In each command, everything that can be refused comes first, and the slow work after it.
#include "llmc/cli/commands.h"

#include <csignal>
#include <cstdio>

#include "llmc/base/parallel.h"
#include "llmc/cli/idle_flags.h"
#include "llmc/cli/launch.h"
#include "llmc/train/device_memory.h"
#include "llmc/train/history.h"
#include "llmc/train/session.h"

namespace llmc {
namespace {

void run_init_only(const Attempt& attempt, PhaseTimes& phases) {
    const RunConfig& run = attempt.run;
    Device device(run.placement.local_rank);
    if (const int64_t bytes = run.layout.all().size() * size_of(run.precision), free = device.capacity_bytes();
        bytes > free) {
        fail("the weights of -e {} need {} of memory, and {} is free; choose a smaller model",
             run.options.model.value_or(kDefaultModel), format_bytes(bytes), format_bytes(free));
    }
    const Tokenizer tokenizer = find_tokenizer(run);
    if (attempt.folder) claim_folder(*attempt.folder, run.group);
    phases.finish("checks");
    Comm comm(device, run.group);
    const ModelState state = build_state(comm, run);
    phases.finish("weights");
    if (attempt.folder && run.group.is_root()) {
        tidy_folder(*attempt.folder, run, {}, tokenizer);
        device.synchronize();
        Download weights(&device, run.layout, state.weights.as(run.precision), run.sharding.all(), run.save_precision);
        Progress progress("saving", run.layout.parameter_count() * size_of(run.save_precision));
        save_model(attempt.folder->model_path(0), weights, progress, run.traits);
        phases.finish("save");
    }
    phases.print();
}

bool ended_by_patience(const Attempt& attempt) {
    const RunConfig& run = attempt.run;
    const std::optional<int64_t> step = run.own_checkpoint();
    if (run.options.patience == 0 || !step || !run.resumed->state.record.evaluated) return false;
    const std::optional<Standing> standing =
        run.group.is_root() ? read_standing(attempt.folder->done_path(*step)) : std::nullopt;
    return !run.group.broadcast(standing && exhausts_patience(run.options, *step, *standing) ? "ended" : "").empty();
}

// True, with a notice, if the checkpoint is good and already at the run's end. -1 `steps` are not known yet.
bool already_finished(const Attempt& attempt, int64_t steps) {
    const RunConfig& run = attempt.run;
    if (!run.resumed || run.options.dry_run || steps < 0) return false;
    const RunRecord& record = run.resumed->state.record;
    if (!run.parent.empty() && record.step >= steps)
        fail_usage(
            "--from '{}' is at step {}, and -x is {}; -x counts from the start of that run, so give a larger one",
            run.options.from, record.step, steps);
    const bool at_end = record.step > steps || (record.step == steps && record.evaluated);
    const bool out_of_patience = ended_by_patience(attempt);
    if ((!at_end && !out_of_patience) || record.guard.non_finite_steps > 0) return false;
    run.group.share_errors<DamagedFile>([&] {
        if (run.group.is_root()) run.resumed->verify();
    });
    if (attempt.damaged.empty() && run.group.is_root())
        attempt.folder->prune(retention_of(run.options, attempt.folder));
    notice("the run is finished: it is at step {} of {}; a larger {} extends it", record.step, steps,
           at_end ? "-x" : "--patience");
    return true;
}

RunRecord starting_record(const Attempt& attempt, const TrainingData& data, const std::string& machine) {
    const RunConfig& run = attempt.run;
    RunRecord record = run.resumed ? run.resumed->state.record : RunRecord();
    if (!record.machine.empty() && record.machine != machine) {
        notice("the checkpoint is from {}; on {} the run sees the same data, and its last digits may differ",
               record.machine, machine);
    }
    record.settings = settings_to_record(attempt.line, run, data.schedule.steps);
    record.working_folder = working_folder();
    record.machine = machine;
    record.chosen = {run.group.size(), run.shape.B, int64_t(run.shape.recompute), run.shape.zero_stage};
    record.validation_rows = data.validation_rows;
    record.order = data.train->order();
    record.shards = data.fingerprints;
    return record;
}

std::string describe_data(const RunConfig& run, const TrainingData& data) {
    const size_t files = data.files.trained.size();
    const double epochs = double(data.schedule.steps) * double(run.tokens_per_step) / double(data.tokens);
    return fmt::format("{} tokens in {} file{}, {}", data.tokens, files, files == 1 ? "" : "s",
                       run.options.overfit ? "the same rows at every step"
                                           : fmt::format("{:.{}g} epochs", epochs, epochs < 999 ? 3 : 6));
}

void print_settings(const RunConfig& run, const TrainingData& data, const std::string& device,
                    const std::string& libraries) {
    const Options& o = run.options;
    const RunShape& shape = run.shape;
    const auto row = [](const char* name, const std::string& value) { say("| {:<9} | {}\n", name, printable(value)); };
    row("model",
        run.file ? run.file->path : fmt::format("{}drawn with seed {}", run.start.base ? "adapters " : "", run.seed));
    if (run.start.base)
        row("base",
            fmt::format("{}, {} frozen parameters", run.start.base->weights.empty() ? "drawn" : run.start.base->path,
                        run.start.base->layout.parameter_count()));
    row("shape", fmt::format("{}, {} parameters", run.layout.shape().descriptor(), run.layout.parameter_count()));
    row("device", Device::is_host() ? fmt::format("{}, {} threads", device, thread_count()) : device);
    row("libraries", libraries);
    row("precision", fmt::format("{} weights{}, {} gradients and moments{}", name_of(run.precision),
                                 shape.state.master ? " with FP32 masters" : "", name_of(shape.state.dtype),
                                 o.fp8 ? ", FP8 products" : ""));
    row("optimizer", o.optimizer == OptimizerKind::Muon ? "Muon on the blocks' matrices, AdamW on the rest" : "AdamW");
    if (o.dpo > 0) row("loss", fmt::format("DPO, beta {:g}", o.dpo));
    row("ranks", run.group.size() == 1 ? "1" : fmt::format("{}, with -z {}", run.group.size(), shape.zero_stage));
    row("memory", fmt::format("{} with -r {}", format_bytes(run.memory.total()), int(shape.recompute)));
    if (shape.state.offload != Offload::None)
        row("offload",
            fmt::format("{}, {} in host memory", name_of(shape.state.offload), format_bytes(run.memory.host)));
    row("data", describe_data(run, data));
    for (const auto& [name, files] : data.files.rows()) row(name, files);
    for (const std::string& source : data.sources) row("source", source);
    row("tokenizer", data.tokenizer.describe());
    row("step",
        fmt::format("{} tokens: {} x (B {}, T {}){}", run.tokens_per_step, ceil_div(run.sequences_per_rank(), shape.B),
                    shape.B, shape.T, run.group.size() > 1 ? " on each rank" : ""));
    const bool constant = o.schedule == Schedule::Kind::Constant;
    row("schedule", fmt::format("{} steps, {}, peak {:g}, warm-up {}, final fraction {:g}, weight decay {:g}",
                                data.schedule.steps, value_text(o.schedule), o.learning_rate,
                                data.schedule.warmup_steps, constant ? 1 : o.final_fraction, o.weight_decay));
    row("rate", data.schedule.describe());
    row("controls", fmt::format("beta1 {:g}, beta2 {:g}, epsilon {:g}, clip {:g}, dropout {:g}", o.beta1, o.beta2,
                                o.epsilon, o.clip, o.dropout));
    row("output", o.output.empty() ? "none: give -o DIR to keep the model" : o.output);
}

// For --dry-run. -1 steps are one epoch of data that was not given.
void print_size_of_run(const RunConfig& run, int64_t steps) {
    say("{} parameters; {} tokens a step{}\n", run.layout.parameter_count(), run.tokens_per_step,
        steps < 0 ? "" : fmt::format("; {} steps, {} tokens in all", steps, steps * run.tokens_per_step));
}

void run_training(const Attempt& attempt, PhaseTimes& phases) {
    RunConfig& run = attempt.run;
    const Options& o = run.options;
    if (already_finished(attempt, o.steps)) return;
    // FP8's rounding would pass for a reward, since the reference is scored without it.
    if (o.fp8 && o.dpo > 0)
        fail_usage("--fp8 is too coarse for the small differences that --dpo learns from; leave it out");

    std::optional<Device> device;  // a dry run with --device-memory plans for a GPU that need not be here
    if (!o.dry_run || o.device_memory == 0) device.emplace(run.placement.local_rank);
    if (device && o.fp8) device->require_fp8();
    std::optional<Comm> comm;
    if (device) {
        const DeviceMemory memory = measure_memory(comm.emplace(*device, run.group), o);
        if (o.dry_run && !Device::is_host()) say("{}", memory.report());
        run.fit_memory(memory.available, device->shares_host_memory());
    } else {
        run.fit_memory(INT64_MAX);
    }
    // llm.c records no settings, so those of its run are the ones given now.
    const bool has_settings = run.resumed && !run.resumed->state.from_llmc;
    const Options recorded = has_settings ? parse_command_line(run.resumed->state.record.settings).options : o;
    refuse_idle_flags(run, recorded);
    if (o.dry_run && !o.train_data && !o.val_data && o.mix.empty() && !exists(kDefaultTrainData)) {
        print_size_of_run(run, o.steps);
        return notice("no data was checked, because -i is not given");
    }
    TrainingData data = open_training_data(run, recorded);
    if (o.dry_run) {
        say("data: {}\n", describe_data(run, data));
        for (const auto& [name, files] : data.files.rows()) say("{}: {}\n", name, printable(files));
        for (const std::string& source : data.sources) say("{}\n", printable(source));
        return print_size_of_run(run, data.schedule.steps);
    }
    if (already_finished(attempt, data.schedule.steps)) return;
    if (attempt.folder) claim_folder(*attempt.folder, run.group);
    phases.finish("checks and device");

    Replica replica = open_replica(*comm, run);
    phases.finish("weights and state");
    const auto libraries = [&] {
        return replica.ops().describe() + (run.group.alone() ? "" : ", " + comm->describe());
    };
    RunRecord start = starting_record(attempt, data, device->name() + " with " + libraries());
    phases.finish("libraries");
    start.tuning = choose_kernels(run, replica, start.machine, start.tuning);
    if (!start.tuning.made_for.empty()) phases.finish("tuning");
    start.reference = data.unscored_pairs ? data.unscored_pairs->score(replica, run) : ReferenceScores();
    if (data.unscored_pairs) phases.finish("reference model");

    if (attempt.folder && run.group.is_root()) tidy_folder(*attempt.folder, run, attempt.damaged, data.tokenizer);
    Session session(run, data, *comm, replica, attempt.folder, start, phases.start());
    print_settings(run, data, device->name(), libraries());  // tuning may have rejected one
    phases.print();
    session.run();
}

// `prints_result` is for commands whose whole result is their output, so that a failed write is a failure.
int with_exit_status(bool prints_result, const std::function<void()>& work) try {
    reserve_standard_descriptors();
    setvbuf(stdout, nullptr, _IOLBF, 0);  // a log file or a pipe should show each step as it ends
    signal(SIGXFSZ, SIG_IGN);             // a file size limit is then a failed write, like a full disk
    Interrupts::hold_save_requests();
    share_threads();
    work();
    if (prints_result && (fflush(stdout) != 0 || ferror(stdout)))
        fail("cannot write to standard output; check the disk or the pipe");
    return 0;
} catch (const std::exception&) {
    return report_current_error();
}

}  // namespace

int run_with_flags(int argc, char** argv, const Story& story, const std::function<void(const CommandLine&)>& work) {
    const bool has_subcommand = argc > 1 && argv[1][0] != '-';
    return with_exit_status(has_subcommand, [&] {
        const CommandLine line = parse_command_line({argv + 1, argv + argc});
        if (line.options.help) return say("{}", help_text(argv[0], line.options.command, story));
        if (line.options.version) return say("{} {}\n", story.program, kVersion);
        work(line);
    });
}

int run_command(int argc, char** argv, const Story& story) {
    if (argc > 1 && argv[1] == std::string("inspect")) {
        return with_exit_status(true, [&] {
            if (argc != 3 || argv[2] == std::string("--help"))
                fail_usage("inspect takes one path: a model, a state, a shard, a tokenizer or a run's folder");
            story.require_honest_name();
            run_inspect(argv[2], story.layouts());
        });
    }
    PhaseTimes phases;
    const auto dispatch = [&](const Attempt& attempt) {
        const Options& options = attempt.run.options;
        if (options.command == Command::Generate) return run_generate(attempt.run);
        if (options.command == Command::Eval) return run_eval(attempt.run);
        options.init_only && !options.dry_run ? run_init_only(attempt, phases) : run_training(attempt, phases);
    };
    return run_with_flags(argc, argv, story, [&](const CommandLine& line) {
        story.require_honest_name();
        with_process_group(line, build_precision(),
                           [&](const Placement& placement) { start_or_resume(line, story, placement, dispatch); });
    });
}

}  // namespace llmc
