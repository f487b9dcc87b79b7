// What the emulator's parts share.
#pragma once
#include <cuda_runtime.h>

#include <string>

namespace emulator {

// For a block: on sm_75, and on the later cards that have the least.
constexpr size_t kSm75SharedBytes = size_t{64} * 1024, kMostSharedBytes = size_t{99} * 1024;
// Only a kernel with clusters, which is for Hopper alone, may take as much as Hopper has.
constexpr size_t kHopperSharedBytes = size_t{227} * 1024;

constexpr int kClusterBlocks = 2;

constexpr int kMultiprocessors = 3, kMostThreads = 1024, kWarp = 32;

// Tests describe the machine through EMULATED_<name> in the environment.
std::string setting(const char* name, const char* otherwise);
int64_t number_setting(const char* name, int64_t otherwise);

// Work runs as late as CUDA allows: when somebody waits for it.
void queue(cudaStream_t stream, std::function<void()> work);

// Queued work says how long it would take, so that the tuner has something to measure.
void spend(double milliseconds);

// A library takes EMULATED_<name> MiB of device memory for itself, or gives them back. False if they are not free.
bool take_memory(const char* name);
void return_memory(const char* name);

// Ends the program if this thread has not chosen its process's GPU.
void require_bound_thread();

// Ends the program unless the bytes lie within one device allocation.
void require_device_memory(const void* memory, size_t bytes);

// Ends the program unless the bytes lie within the running block's dynamic shared memory.
void require_shared_memory(const void* memory, size_t bytes);

// Whether the running thread has started a cp.async that it has not waited for.
bool has_copies_under_way();

[[noreturn]] void misuse(const char* what);

// Runs every thread of every block, with a fibre for each thread.
void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
void run_clusters(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// Lets the cluster's other threads run, and returns once `ready` says so.
void wait_until(const std::function<bool()>& ready);

// Gives each block of the next cluster its shared memory, full of NaN and without barriers.
void begin_cluster(size_t shared_bytes);

}  // namespace emulator
