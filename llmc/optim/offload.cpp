#include "llmc/optim/offload.h"

namespace llmc {
namespace {

constexpr int64_t kMostRelayBytes = 16 * kMiB;

// In the order master, m, v, grads. An Arena without a block only counts their bytes.
std::array<Array, 4> cut_host_arrays(Arena& arena, int64_t state, int64_t gradients, StateFormat format) {
    const auto take = [&](DType dtype, int64_t count) {
        return count > 0 ? Array{arena.take<std::byte>(count * size_of(dtype)).data, dtype, count}
                         : Array{nullptr, dtype};
    };
    return {take(DType::FP32, format.master ? state : 0), take(format.dtype, state), take(format.dtype, state),
            take(format.dtype, format.offload == Offload::All ? gradients : 0)};
}

}  // namespace

int64_t HostState::bytes(int64_t state_elements, int64_t gradient_elements, StateFormat format) {
    Arena arena;
    if (format.offload != Offload::None) cut_host_arrays(arena, state_elements, gradient_elements, format);
    return arena.used();
}

HostState::HostState(Device& device, const Sharding& sharding, StateFormat format)
    : memory_(device, bytes(sharding.state().size(), sharding.gradients().size(), format), "the offloaded state") {
    memory_.touch();
    Arena arena(memory_.data());
    const auto arrays = cut_host_arrays(arena, sharding.state().size(), sharding.gradients().size(), format);
    std::tie(master, m, v, grads) = std::tuple_cat(arrays);
}

OffloadRing::OffloadRing(Device& device, int64_t slot_bytes, bool host_is_pinned)
    : device_(device),
      memory_(zeros(device, kSlots * slot_bytes, "the offload ring")),
      relay_bytes_(std::min(ceil_div(slot_bytes, 8), kMostRelayBytes)) {
    device.synchronize();  // the first upload must not overtake the zeroing
    if (host_is_pinned) return;
    relays_.emplace(device, 2 * relay_bytes_, "the offload ring's relays").pin();
    if (!relays_->is_pinned()) relays_.reset();
}

void OffloadRing::upload(const Copy& copy) {
    const auto bytes = int64_t(copy.host.bytes());
    if (!relays_) return uploads_.upload(copy.on_device, copy.host.data, bytes);
    for (int64_t done = 0; done < bytes; done += relay_bytes_) {
        const int64_t part = std::min(relay_bytes_, bytes - done);
        uploads_.copy_on_host(relays_->data(), copy.host.data + done, part);
        uploads_.upload(copy.on_device + done, relays_->data(), part);
    }
}

void OffloadRing::download(const Copy& copy) {
    const auto bytes = int64_t(copy.host.bytes());
    if (!relays_) return downloads_.download(copy.host.data, copy.on_device, bytes);
    std::byte* relay = relays_->data() + relay_bytes_;
    for (int64_t done = 0; done < bytes; done += relay_bytes_) {
        const int64_t part = std::min(relay_bytes_, bytes - done);
        downloads_.download(relay, copy.on_device + done, part);
        downloads_.copy_on_host(copy.host.data + done, relay, part);
    }
}

void OffloadRing::acquire(size_t turn, const std::vector<Copy>& copies) {
    uploads_.wait_for(freed_[turn % kSlots]);
    for (const Copy& copy : copies) upload(copy);
    uploads_.record(uploaded_);
    device_.wait_for(uploaded_);
}

void OffloadRing::release(size_t turn, const std::vector<Copy>& copies) {
    device_.record(computed_);
    downloads_.wait_for(computed_);
    for (const Copy& copy : copies) download(copy);
    downloads_.record(freed_[turn % kSlots]);
}

}  // namespace llmc
