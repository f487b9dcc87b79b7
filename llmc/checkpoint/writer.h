// Writes a run's checkpoints and prunes old ones. Without a folder it does nothing.
// Every rank writes the state that it owns. Rank 0 also writes the model, and alone changes the folder otherwise.
#pragma once
#include <atomic>
#include <future>
#include <optional>

#include "llmc/checkpoint/run_folder.h"
#include "llmc/checkpoint/standing.h"
#include "llmc/checkpoint/state_file.h"
#include "llmc/ops.h"

namespace llmc {

class CheckpointWriter {
public:
    struct Settings {
        RunFolder* folder;
        DType model_dtype;
        Retention retention;
        TransferSettings transfer;
        std::optional<int64_t> resumed_step;
        bool offloaded;  // the master and the moments are in host memory
    };

    CheckpointWriter(const Settings& settings, Comm& comm, const Sharding& sharding, const OptimizerArrays& arrays);
    ~CheckpointWriter() { wait(); }

    void warn_if_disk_is_small(int64_t step, int64_t last_step) const;

    // Returns once the arrays are copied to the host, if they fit there; else once they are written.
    // An offloaded run makes no copy and returns at once, so it must call before_update().
    // A failure is only a notice, since a later save may succeed.
    void save_in_background(const RunRecord& record, const Standing& standing);

    // Waits for a save that is still reading the arrays themselves.
    void before_update();

    // Returns once the checkpoint is durable, or fails.
    void save_last(const RunRecord& record, const Standing& standing);

    // Waits for the save or the pruning that is under way.
    void wait();

    // For --keep-best. It counts from the next save on.
    void note_validation(int64_t step, double loss) { new_losses_[step] = loss; }

    // Says that the weights have proved sound since the latest save, so older checkpoints may go.
    void confirm();

    // Ends a run whose weights have given NaN since `first_bad_step`, so that a resume starts from before that.
    [[noreturn]] void fail_diverged(int64_t first_bad_step, int64_t last_step);

private:
    bool begin_saving(const RunRecord& record, const Standing& standing);
    void write(const RunRecord& record, bool in_foreground, const std::vector<NamedArray>& arrays);
    void on_root(const std::function<void()>& work);
    std::vector<NamedArray> take_snapshot();
    void prune() const;
    int64_t file_bytes(int64_t state_elements) const;

    Settings settings_;
    Device& device_;
    ProcessGroup& group_;
    const Sharding& sharding_;
    std::vector<NamedArray> arrays_;  // on rank 0 the model file's source; then the state's arrays
    std::optional<StagingBuffer> snapshot_;
    std::map<int64_t, double> new_losses_;  // kept apart, because the worker may be reading the retention's

    // The worker uses these four; others touch them only when it is idle.
    std::string marker_text_;
    std::optional<int64_t> durable_step_;
    bool prune_due_, prune_first_ = false;

    bool confirmed_ = false, reads_live_arrays_ = false;
    std::atomic<double> held_up_since_{0};  // when training began to wait for such a save
    std::future<void> worker_;
};

}  // namespace llmc
