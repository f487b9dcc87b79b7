// cudnn_plans CAPABILITY VERSION B,T,H[/K],D[,packed]...
//
// Asks the real cuDNN for plans of the trainer's own attention graphs, on a GPU that is only described. For each shape
// and pass it prints how many sequences an execution takes, or the refusal. A VERSION other than 0, as in 91400, is
// what the library seems to be to the frontend and to our code.
#include <dlfcn.h>
#include <fmt/core.h>

#include <cstdio>
#include <cstring>

#include "llmc/cuda/attention_cudnn.h"

namespace {

int capability = 0;
size_t pretended_version = 0;

std::string describe_gpu() {
    const bool large = capability == 80 || capability == 90 || capability == 100;
    const int multiprocessors = capability == 80 ? 108 : capability == 100 ? 148 : capability == 120 ? 170 : 132;
    const int shared_kib = !large ? 99 : capability == 80 ? 163 : 227;
    return fmt::format(
        R"({{"deviceVer": {}, "multiProcessorCount": {}, "maxSharedMemoryPerBlockOptin": {}, "maxThreadsPerSM": {},
        "maxCtasPerSM": {}, "warpSize": 32, "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
        "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxThreadsPerBlock": 1024, "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2147483647, 65535, 65535], "totalGlobalMem": 85899345920, "l2CacheSize": 52428800,
        "smClockRateKHz": 1755000, "memClockRateKHz": 2619000, "supportCoopLaunch": 1, "isTccDriver": 0,
        "pciDeviceId": 0, "cudaDeviceId": 0, "driverVer": 13000, "deviceName": "described GPU"}})",
        10 * capability, multiprocessors, 1024 * shared_kib, large ? 2048 : 1536, large ? 32 : 24);
}

}  // namespace

// The frontend asks the runtime about the GPU too. These take the place of the libraries' functions.
cudaError_t cudaGetDevice(int* device) {
    *device = 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
    *properties = {};
    properties->major = capability / 10;
    properties->minor = capability % 10;
    return cudaSuccess;
}

extern "C" size_t cudnnGetVersion() {
    const auto real = reinterpret_cast<size_t (*)()>(dlsym(RTLD_NEXT, "cudnnGetVersion"));
    return pretended_version != 0 ? pretended_version : real();
}

int main(int argc, char** argv) try {
    using llmc::CudnnAttention;
    if (argc < 4) throw std::invalid_argument("usage: cudnn_plans CAPABILITY VERSION B,T,H,D...");
    capability = std::stoi(argv[1]);
    pretended_version = std::stoul(argv[2]);
    const auto cudnn = CudnnAttention::start(nullptr, capability / 10, describe_gpu());
    for (int i = 3; i < argc; i++) {
        CudnnAttention::Pass pass{};
        if (sscanf(argv[i], "%ld,%ld,%ld,%ld", &pass.B, &pass.T, &pass.H, &pass.D) == 4) pass.K = pass.H;
        if (pass.K == 0 && sscanf(argv[i], "%ld,%ld,%ld/%ld,%ld", &pass.B, &pass.T, &pass.H, &pass.K, &pass.D) != 5)
            throw std::invalid_argument(argv[i]);
        pass.packed = strstr(argv[i], ",packed") != nullptr;
        for (const bool backward : {false, true}) {
            pass.backward = backward;
            constexpr int64_t kLeastScratch = 32 << 20;
            try {
                fmt::print("{}\n",
                           cudnn->plan(pass, backward ? CudnnAttention::workspace_allowance(pass) : kLeastScratch));
            } catch (const llmc::CudnnRefusal& refusal) {
                fmt::print("{:.200}\n", refusal.what());
            }
        }
    }
} catch (const std::exception& error) {
    puts(error.what());
}
