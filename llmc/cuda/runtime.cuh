// Host-side plumbing that the CUDA back end's files share.
#pragma once
#include <cuda_runtime.h>

#include <memory>
#include <type_traits>

#include "llmc/base/error.h"
#include "llmc/device.h"

namespace llmc {

inline void check(cudaError_t status, const char* doing) {
    if (status == cudaSuccess) return;
    fail("CUDA failed to {}: {} ({}); check the GPU with nvidia-smi", doing, cudaGetErrorString(status),
         cudaGetErrorName(status));
}

// Owns a library handle: Owned<cudaStream_t, cudaStreamDestroy>.
template <auto Destroy>
struct Destroyer {
    template <class Handle>
    void operator()(Handle handle) const noexcept {
        Destroy(handle);
    }
};
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

inline OwnedStream make_stream() {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    return OwnedStream(stream);
}

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, flags), "create an event");
    return Event(event);
}

// Waits for the context if it is still being created, and makes it this thread's: a new thread starts on GPU 0.
void bind_thread(Device& device);

cudaStream_t compute_stream(Device& device);
int gpu_index(Device& device);
const cudaDeviceProp& properties(Device& device);

}  // namespace llmc
