// --offload: the optimizer's arrays lie in pinned host memory, and pass through a small ring of slots on the device.
#pragma once
#include "llmc/params/memory_plan.h"
#include "llmc/params/sharding.h"
#include "llmc/params/transfer.h"

namespace llmc {

// The arrays in host memory, all in one allocation. They start as zeros.
class HostState {
public:
    static int64_t bytes(int64_t state_elements, int64_t gradient_elements, StateFormat format);

    HostState(Device& device, const Sharding& sharding, StateFormat format);

    // Call it once the arrays are filled, which makes it many times faster.
    void pin() { memory_.pin(); }
    bool is_pinned() const { return memory_.is_pinned(); }

    Array master, m, v, grads;  // master and grads are absent if the format has none here
    bool master_is_loaded = false;

private:
    StagingBuffer memory_;
};

// While the device computes in one slot, the next is being uploaded and the one before is being downloaded. Nothing
// here makes the host wait, except drain(), so it queues each upload long before the device needs it.
class OffloadRing {
public:
    static constexpr size_t kSlots = 3;

    // Host memory, and its place in a slot.
    struct Copy {
        Array host;
        std::byte* on_device;
    };

    // A copy of unpinned memory would make the host wait. So where the state could not be pinned, as under WSL 2, each
    // direction goes through a small pinned relay, which its own stream fills or empties.
    OffloadRing(Device& device, int64_t slot_bytes, bool host_is_pinned);

    // Turns are numbered as the caller likes, and each takes the slot of its number modulo kSlots.
    std::byte* slot(size_t turn) const { return memory_.data() + memory_.bytes() / kSlots * (turn % kSlots); }

    // Compute work that is queued from now on may use the slot, and finds these copies in it.
    void acquire(size_t turn, const std::vector<Copy>& copies);

    // Once the compute work so far is done, these copies go to the host, and then the slot is free.
    void release(size_t turn, const std::vector<Copy>& copies);

    // Returns when the host has all that was released.
    void drain() { downloads_.wait(); }

private:
    void upload(const Copy& copy);
    void download(const Copy& copy);

    Device& device_;
    DeviceBuffer memory_;
    int64_t relay_bytes_;
    std::optional<StagingBuffer> relays_;  // that of the uploads, and behind it that of the downloads
    CopyStream uploads_{device_}, downloads_{device_};
    StreamEvent uploaded_{device_}, computed_{device_};
    std::array<StreamEvent, kSlots> freed_{StreamEvent(device_), StreamEvent(device_), StreamEvent(device_)};
};

}  // namespace llmc
