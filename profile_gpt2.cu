// Two training steps on made-up tokens, for a profiler. The second lies in the NVTX range "profiled".
// It takes the trainer's flags, and `-e d12 -b 24` unless they say otherwise.
//
//   nsys profile ./profile_gpt2cu -b 64 -r 0
//   ncu --nvtx --nvtx-include profiled/ --set full -o profile ./profile_gpt2cu -e d48 -b 16

#define main trainer_main
#include "train_gpt2.cu"
#undef main

#include "llmc/train/device_memory.h"

namespace llmc {
namespace {

void profile(RunConfig& run) {
    Device device;
    if (run.options.fp8) device.require_fp8();
    Comm comm(device, run.group);
    run.fit_memory(measure_memory(comm, run.options).available, device.shares_host_memory());
    Replica replica = open_replica(comm, run);
    choose_kernels(run, replica, device.name() + " with " + replica.ops().describe(), {});

    const Batch batch = random_batch(run.shape.B, run.shape.T, run.layout.shape().vocabulary);
    const auto step = [&](const char* name) {
        const ProfiledRange range(name);
        const double start = now();
        replica.forward_and_backward(batch, {}, 1 / float(batch.B * batch.T));
        const double losses = replica.take_losses_and_squared_gradients()[0];
        replica.update({float(run.options.learning_rate), 0, 1, 0.9F, 0.95F, 1e-8F, 1, 1, {}});
        device.synchronize();
        say("{}: loss {:f}, {:.2f} ms for B {}, T {}\n", name, losses / double(batch.B * batch.T),
            1e3 * (now() - start), batch.B, batch.T);
    };
    step("warm-up");
    step("profiled");
}

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    using namespace llmc;
    return run_with_flags(argc, argv, kGPT2, [](const CommandLine& line) {
        Options flags = line.options;
        if (flags.command != Command::Train)
            fail_usage("this program profiles training; use the trainer for generate and eval");
        if (!flags.model) flags.model = "d12";
        if (!flags.batch && flags.total_batch < 0) flags.batch = 24;
        ProcessGroup alone;
        RunConfig run(flags, kGPT2, {alone});
        profile(run);
    });
}
