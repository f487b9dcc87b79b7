#include "llmc/train/device_memory.h"

#include <algorithm>

#include "llmc/base/host.h"

namespace llmc {

DeviceMemory measure_memory(Comm& comm, const Options& options) {
    Device& device = comm.device();
    const int64_t opened = device.free_bytes();
    comm.connect();
    const int64_t in_the_plan = std::clamp<int64_t>(opened - device.free_bytes(), 0, Comm::reserved_bytes());
    const int64_t left = device.free_bytes_beside_libraries(options.attention == AttentionKind::Auto) + in_the_plan;

    DeviceMemory memory;
    memory.capacity = std::max(device.capacity_bytes(), opened);
    memory.context = memory.capacity - opened;
    memory.libraries = std::max<int64_t>(opened - left, 0);
    memory.kernels = Device::reserved_bytes();
    memory.available = std::max<int64_t>(opened - memory.libraries - memory.kernels, 0);
    return memory;
}

std::string DeviceMemory::report() const {
    const auto row = [](const char* name, int64_t bytes) {
        return fmt::format("  {:<12} {:>12}\n", name, format_bytes(bytes));
    };
    return "device memory:\n" + row("capacity", capacity) + row("context", context) + row("libraries", libraries) +
           row("kernels", kernels);
}

}  // namespace llmc
