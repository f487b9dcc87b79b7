// -y 1 and --from: which checkpoint a run goes on from.
#include <algorithm>

#include "llmc/cli/commands.h"
#include "llmc/cli/implied_flags.h"
#include "llmc/train/history.h"

namespace llmc {
namespace {

// A relative path is taken from the folder that the run was started in. If nothing is there, the project has moved,
// and it is taken from the current folder.
void relocate(std::optional<std::string>& recorded, const char* standard, const std::string& folder) {
    const std::string pattern = recorded.value_or(standard);
    if (starts_with(pattern, "/") || folder == working_folder()) return;
    for (std::string there : {folder, escape_glob(folder)}) {
        there.append("/").append(pattern);
        if (expand_glob(there).empty()) continue;
        recorded = there;
        return;
    }
}

CommandLine settings_to_go_on_with(const CommandLine& line, const RunRecord& record) {
    CommandLine resumed = resumed_command_line(line, record);
    if (record.settings.empty()) return resumed;
    const Options& flags = line.options;
    Options& o = resumed.options;
    if (o.dpo > 0 && !is_given(line, "--lr") && parse_command_line(record.settings).options.dpo == 0) {
        fail_usage(
            "--dpo needs a far lower rate than most runs, and this one's is {:g}; give -l, such as -l 1e-6, or "
            "start a new run with -e",
            o.learning_rate);
    }
    if (!flags.train_data && o.mix.empty()) relocate(o.train_data, kDefaultTrainData, record.working_folder);
    if (!flags.val_data && (o.val_data || o.mix.empty())) relocate(o.val_data, kDefaultValData, record.working_folder);
    if (!flags.hellaswag_data) relocate(o.hellaswag_data, kDefaultHellaSwag, record.working_folder);
    for (size_t i = 0; flags.mix.empty() && i < o.mix.size(); i++) {
        std::optional<std::string> pattern = o.mix[i].pattern;
        relocate(pattern, "", record.working_folder);
        o.mix[i].pattern = *pattern;
    }
    return resumed;
}

// Starting afresh is right only if no save was ever finished here. Step 0 alone is what --init-only leaves.
void require_nothing_to_lose(const RunFolder& folder, const RunFolder::Contents& contents) {
    if (contents.complete.empty() && (contents.unmarked.empty() || contents.unmarked.back() == 0)) return;
    std::string advice =
        "restore one from a copy, or start a new run with -y 0, which sets the old files aside (-e can name one of its "
        "models)";
    if (const int64_t step = contents.complete.empty() ? contents.unmarked.back() : -1;
        exists(folder.model_path(step))) {
        advice = fmt::format("its last model is whole, and `-y 0 -e {}` trains on from it with a new optimizer",
                             folder.model_path(step));
        if (exists(folder.state_path(step, 0)))
            advice +=
                fmt::format("; or, to resume from its state too, `touch '{}'` and run again", folder.done_path(step));
    }
    fail("-y 1: '{}' has no good checkpoint, and nothing in it was changed; {}", folder.path(), advice);
}

void name_partial_checkpoints(const RunFolder& folder, const RunFolder::Contents& contents) {
    const int64_t newest = contents.complete.empty() ? 0 : contents.complete.back();
    for (const auto* steps : {&contents.interrupted, &contents.unmarked}) {
        for (const int64_t step : *steps) {
            if (step > newest)
                notice("passing over step {} in '{}': it has no DONE_{:08}, so its save was not finished", step,
                       folder.path(), step);
        }
    }
}

// A checkpoint that rank 0 can open is good. If another rank cannot, that rank is at fault, so the run ends instead of
// falling back to an older checkpoint.
void open_after_root(const std::function<void()>& open) {
    try {
        open();
    } catch (const Error& error) {
        fail("{}; rank 0 can read this checkpoint, so check that -o is a folder that all ranks share", error.what());
    }
}

std::optional<Checkpoint> open_on_every_rank(ProcessGroup& group, const RunFolder& folder, int64_t step,
                                             const LayoutOf& layout_of, std::string& damage) {
    std::optional<Checkpoint> checkpoint;
    try {
        if (group.is_root()) checkpoint.emplace(folder, step, layout_of);
    } catch (const NewerFormat&) {
        throw;
    } catch (const OtherModel&) {
        throw;
    } catch (const Error& error) {
        damage = error.what();
    }
    damage = group.broadcast(damage);
    if (damage.empty() && !checkpoint)
        open_after_root([&] { checkpoint.emplace(Checkpoint::begin_opening(folder, step, layout_of)); });
    return checkpoint;
}

// Likewise, damage counts only if rank 0 sees it too. Otherwise it lies in one host's disk or mount.
void require_damage_seen_by_root(ProcessGroup& group, const Checkpoint& checkpoint, const DamagedFile& damage) {
    if (group.alone()) return;
    try {
        group.share_errors<DamagedFile>([&] {
            if (group.is_root()) checkpoint.verify();
        });
    } catch (const DamagedFile&) {
        return;
    }
    fail("{}; rank 0 reads this checkpoint without fault, so check that rank's host and its -o", damage.what());
}

// --from. The parent is only read, and is not locked, so it may still be training.
void branch(const CommandLine& line, const Story& story, const Placement& placement, RunFolder* folder,
            const std::function<void(const Attempt&)>& work) {
    const Options& flags = line.options;
    const std::optional<RunStep> parent = find_step(flags.from, /*needs_state=*/true);
    if (!parent) fail("--from '{}' names no run's folder; write it as RUN@STEP or RUN@best", flags.from);
    if (same_file(parent->folder.path(), flags.output))
        fail_usage("--from '{}' leaves that run as it is, so -o must be another folder; -y 1 goes on with a run",
                   flags.from);
    const int64_t step = std::stol(placement.group.broadcast(std::to_string(parent->step)));
    std::string damage;
    std::optional<Checkpoint> checkpoint =
        open_on_every_rank(placement.group, parent->folder, step, story.layouts(), damage);
    if (!checkpoint) fail("--from '{}': {}", flags.from, damage);
    notice("starting from step {} of '{}'{}", step, parent->folder.path(), flags.model ? "; -e is not used" : "");
    const CommandLine settings = settings_to_go_on_with(line, checkpoint->state.record);
    RunConfig run(settings.options, story, placement, &*checkpoint);
    run.parent = parent->folder.path();
    if (!placement.group.is_root()) open_after_root([&] { checkpoint->finish_opening(parent->folder, run.sharding); });
    work({settings, run, folder, {}});
}

}  // namespace

void start_or_resume(const CommandLine& line, const Story& story, const Placement& placement,
                     const std::function<void(const Attempt&)>& work) {
    const Options& flags = line.options;
    if (flags.resume && flags.output.empty()) fail_usage("-y 1 needs -o DIR, the folder of the run to go on with");
    if (flags.resume && flags.init_only)
        fail_usage("--init-only starts a model, and -y 1 goes on with one; leave one of them out");
    if (!flags.from.empty() && (flags.init_only || (flags.output.empty() && !flags.dry_run)))
        fail_usage("--from starts a run in another folder; give -o DIR, and leave out --init-only");
    if (flags.epochs && is_given(line, "--steps"))
        fail_usage("--epochs and -x both set the length of the run; leave one of them out");
    std::optional<RunFolder> folder;
    if (!flags.output.empty()) folder.emplace(flags.output);

    ProcessGroup& group = placement.group;
    if (flags.resume) {
        RunFolder::Contents contents;
        if (group.is_root() && exists(flags.output)) {
            if (!flags.dry_run) folder->lock();
            contents = folder->contents();
        }
        contents.complete = values_in<int64_t>(group.broadcast(bytes_of(contents.complete)));
        name_partial_checkpoints(*folder, contents);
        std::vector<int64_t> damaged;
        const auto pass_over = [&](int64_t step, const std::string& damage) {
            notice("passing over the checkpoint of step {}: {}", step, damage);
            damaged.push_back(step);
        };
        for (auto step = contents.complete.rbegin(); step != contents.complete.rend(); ++step) {
            std::string damage;
            std::optional<Checkpoint> checkpoint = open_on_every_rank(group, *folder, *step, story.layouts(), damage);
            if (!checkpoint) {
                pass_over(*step, damage);
                continue;
            }
            notice("resuming from step {} of '{}'{}", *step, flags.output, flags.model ? "; -e is not used" : "");
            const CommandLine resumed = settings_to_go_on_with(line, checkpoint->state.record);
            RunConfig run(resumed.options, story, placement, &*checkpoint);
            if (!group.is_root()) open_after_root([&] { checkpoint->finish_opening(*folder, run.sharding); });
            Attempt attempt{resumed, run, &*folder, damaged};
            std::copy_if(contents.unmarked.begin(), contents.unmarked.end(), std::back_inserter(attempt.damaged),
                         [&](int64_t other) { return other > *step; });
            try {
                return work(attempt);
            } catch (const DamagedFile& error) {
                require_damage_seen_by_root(group, *checkpoint, error);
                pass_over(*step, error.what());
            }
        }
        require_nothing_to_lose(*folder, contents);
    }
    if (!flags.from.empty()) return branch(line, story, placement, folder ? &*folder : nullptr, work);
    if (flags.resume && !flags.model && !exists(kDefaultModel)) {
        fail("-y 1: '{}' holds no checkpoint; check the folder's name, or give -e and -i to start a run there",
             flags.output);
    }
    const CommandLine fresh = with_implied_flags(line, story.sizes, group.size());
    RunConfig run(fresh.options, story, placement);
    work({fresh, run, folder ? &*folder : nullptr, {}});
}

}  // namespace llmc
