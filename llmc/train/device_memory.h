// How much of a device's memory a run can plan with, once the context and the libraries have taken theirs.
#pragma once
#include <string>

#include "llmc/comm.h"
#include "llmc/train/options.h"

namespace llmc {

// In bytes. The last four add up to the first, unless nothing is available.
struct DeviceMemory {
    int64_t capacity = 0;
    int64_t context = 0;    // with what other programs hold, since CUDA does not tell them apart
    int64_t libraries = 0;  // without the part of NCCL's that the plan itself holds
    int64_t kernels = 0;    // left to those that load in the first step
    int64_t available = 0;

    // For --dry-run.
    std::string report() const;
};

// Starts the libraries, and measures. Every rank calls it, before it allocates anything.
DeviceMemory measure_memory(Comm& comm, const Options& options);

}  // namespace llmc
