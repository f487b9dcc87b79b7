// Moves a whole array of parameters between the host and the device. Init, load and save all go through here, so
// nothing is copied tensor by tensor from pageable memory.
#pragma once
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "llmc/base/host.h"
#include "llmc/base/progress.h"
#include "llmc/device.h"
#include "llmc/params/range_set.h"

namespace llmc {

enum class Staging {
    Auto,    // Bulk if the array fits `host_memory`, else Stream
    Bulk,    // fill one host buffer, pin it, upload it in one copy
    Stream,  // through a small ring of pinned slots, so that filling and uploading overlap
};

struct TransferSettings {
    Staging staging = Staging::Auto;
    int64_t host_memory = 0;  // bytes; 0 is half of this rank's share of what is available
    int64_t ranks_on_host = 1;

    int64_t host_allowance() const {
        return host_memory > 0 ? host_memory : available_host_memory() / ranks_on_host / 2;
    }
};

// Host memory that can be pinned, and then stays so until it is freed.
class StagingBuffer {
public:
    StagingBuffer(Device& device, int64_t bytes, const char* what)
        : device_(device), memory_(allocate_host(bytes, what)), bytes_(bytes) {}
    ~StagingBuffer();

    // Pinning pages that threads have already filled is many times faster than allocating pinned memory.
    // If the system refuses, it says so, and copies are slower.
    void pin();
    bool is_pinned() const { return pinned_; }
    void touch() const;
    std::byte* data() const { return memory_.get(); }

private:
    Device& device_;
    HostMemory memory_;
    int64_t bytes_;
    bool pinned_ = false;
};

// A new device array, which the threads of an OpenMP loop fill from the host. On the CPU they write in place.
class Upload {
public:
    // The array has room for `held`. This rank fills `filled`, which lies within that.
    Upload(Device& device, const ParameterLayout& layout, DType dtype, const TransferSettings& settings,
           const std::string& what, RangeSet held, RangeSet filled);

    Device& device() const { return device_; }
    const ParameterLayout& layout() const { return layout_; }

    // Calls `fill` on host memory for consecutive parts of the piece. What it writes there, in `dtype`, is converted.
    using Fill = std::function<void(const Array& values)>;
    void write(const Range& piece, DType dtype, const Fill& fill) { write(piece, dtype, grain_, fill); }

    // The same for a generator of floats, in parts that stay in the cache.
    void generate(const Range& piece, const std::function<void(Span<float>)>& fill);

    // Ends the filling. With bulk staging, pins the buffer and returns its ranges, which the caller is to upload.
    // Otherwise everything is on the device already, and it returns none.
    std::vector<Range> pin();
    Array on_host(const Range& range) const { return filled_.part_of({staging_->data(), dtype_}, range); }
    Array on_device(const Range& range) const { return held_.part_of(destination_.as(dtype_), range); }

    DeviceBuffer take_array() { return std::move(destination_); }

    // How many threads may write.
    static int most_threads();

private:
    enum class Route { InPlace, Bulk, Stream };

    // One thread's two slots of the ring: it fills one while the other is being copied.
    struct ThreadSlots {
        std::optional<CopyStream> copies[2];
        int current = 0;
        Range places;  // in the array, of what the current slot holds so far
        std::vector<std::byte> unconverted;
    };

    static Route choose_route(Device& device, int64_t bytes, const TransferSettings& settings);
    void write(const Range& piece, DType dtype, int64_t grain, const Fill& fill);
    Array host_memory_for(const Range& range);
    Array current_slot(int thread);
    void send_slot(int thread);

    Device& device_;
    const ParameterLayout& layout_;
    DType dtype_;
    RangeSet held_, filled_;
    int64_t grain_, slot_elements_;
    Route route_;
    Progress progress_;
    DeviceBuffer destination_;
    std::optional<StagingBuffer> staging_;
    std::vector<ThreadSlots> threads_;
    std::shared_future<void> allocated_;
};

// Completes an array of which each rank has filled its shards.
DeviceBuffer gather_shards(Comm& comm, DeviceBuffer array, DType dtype, const std::vector<Shard>& shards);

// Reads an array back in the order of a file, a block at a time.
class Download {
public:
    // `source` holds `held`, and `device` is null if it lies on the host. The values come in `dtype`.
    // Work that writes the source must be finished. Other work may go on, since the copies take a stream of their own.
    Download(Device* device, const ParameterLayout& layout, const Array& source, const RangeSet& held, DType dtype);

    const ParameterLayout& layout() const { return layout_; }
    DType dtype() const { return dtype_; }

    // At most kBlockElements. The result lasts until the next call.
    Array read(const Range& indices);

private:
    const ParameterLayout& layout_;
    Array source_;
    const RangeSet& held_;
    DType dtype_;
    std::optional<StagingBuffer> staging_;
    std::optional<CopyStream> copy_;
    std::vector<std::byte> converted_;
};

// Files are written, read and checksummed in blocks of this size. It is part of the checkpoint format.
constexpr int64_t kBlockElements = 1 << 20;

}  // namespace llmc
