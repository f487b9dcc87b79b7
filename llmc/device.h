// The first part of a back end's contract: its memory and the copies to and from it.
// llmc/cuda and llmc/cpu each define everything declared here.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "llmc/base/tensor.h"

namespace llmc {

class StreamEvent;

// Work is queued on the device's one compute stream and runs in order.
class Device {
public:
    // True where allocations are plain host memory, so that producers may write in place.
    static bool is_host();

    // Finds the device of this host's `local_rank`-th process, or fails with the reason. Slow set-up goes on in
    // the background.
    explicit Device(int64_t local_rank = 0);
    ~Device();

    const std::string& name() const;
    int64_t capacity_bytes() const;  // an upper bound on free_bytes() that needs no waiting
    int64_t free_bytes();
    bool shares_host_memory() const;  // one pool for both sides, as on GB10

    // The same while the libraries of the ops are at work. It starts them for a moment, to see what they take.
    int64_t free_bytes_beside_libraries(bool with_cudnn);

    // What the memory plan leaves to the kernels that load when a step first calls them.
    static int64_t reserved_bytes();

    // Fails, with the reason, unless the device has sound FP8 products.
    void require_fp8() const;

    // Utilisation, clocks, power and temperature in one line; empty if there are none to read.
    std::string telemetry();

    std::byte* allocate(int64_t bytes, const char* what);  // aligned to 256 bytes, content unspecified
    void release(std::byte* memory) noexcept;

    void zero(void* memory, int64_t bytes);
    void upload(void* to, const void* host, int64_t bytes);      // queued; `host` is free again on return
    void download(void* host, const void* from, int64_t bytes);  // waits for all queued work
    void synchronize();
    void record(StreamEvent& event);
    void wait_for(const StreamEvent& event);

    // Page-locks host memory for fast copies. Returns null, or the name of the error if the system refuses.
    const char* pin(std::byte* host, int64_t bytes);
    void unpin(std::byte* host) noexcept;

    struct State;
    State& state() { return *state_; }

private:
    std::unique_ptr<State> state_;
};

// Orders two streams without making the host wait. record() marks the work that one has queued so far. What another
// queues after wait_for() starts when that is done, or at once if nothing was ever recorded.
class StreamEvent {
public:
    explicit StreamEvent(Device& device);
    ~StreamEvent();

    struct State;
    State& state() const { return *state_; }

private:
    std::unique_ptr<State> state_;
};

// A queue of large copies beside the compute stream, for use by one thread at a time.
// Host memory must stay untouched until wait() returns. Destruction waits too.
class CopyStream {
public:
    explicit CopyStream(Device& device);
    ~CopyStream();

    void upload(void* to, const void* host, int64_t bytes);
    void download(void* host, const void* from, int64_t bytes);
    void copy_on_host(void* to, const void* from, int64_t bytes);  // in its turn, like the others
    void record(StreamEvent& event);
    void wait_for(const StreamEvent& event);
    void wait();

private:
    struct State;
    std::unique_ptr<State> state_;
};

// Names the work that is queued during its life, for a profiler.
class ProfiledRange {
public:
    explicit ProfiledRange(const char* name);
    ProfiledRange(const ProfiledRange&) = delete;
    ~ProfiledRange();  // NOLINT(performance-trivially-destructible): only the CPU's is trivial
};

// The one owner of a device allocation.
class DeviceBuffer {
public:
    DeviceBuffer() = default;
    DeviceBuffer(Device& device, int64_t bytes, const char* what)
        : memory_(bytes > 0 ? device.allocate(bytes, what) : nullptr, Release{&device}), bytes_(bytes) {}

    std::byte* data() const { return memory_.get(); }
    int64_t bytes() const { return bytes_; }
    Array as(DType dtype) const { return {data(), dtype, bytes_ / size_of(dtype)}; }

private:
    struct Release {
        Device* device;
        void operator()(std::byte* memory) const noexcept { device->release(memory); }
    };
    std::unique_ptr<std::byte, Release> memory_{nullptr, Release{nullptr}};
    int64_t bytes_ = 0;
};

inline DeviceBuffer zeros(Device& device, int64_t bytes, const char* what) {
    DeviceBuffer buffer(device, bytes, what);
    if (bytes > 0) device.zero(buffer.data(), bytes);
    return buffer;
}

// A short run of device elements, as floats on the host.
template <class T>
std::vector<float> download_floats(Device& device, const T* from, int64_t count) {
    std::vector<T> stored(count);
    device.download(stored.data(), from, count * int64_t{sizeof(T)});
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; i++) values[i] = to_float(stored[i]);
    return values;
}

}  // namespace llmc
