#include "llmc/params/transfer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "llmc/base/convert.h"
#include "llmc/base/error.h"
#include "llmc/base/parallel.h"

namespace llmc {
namespace {

constexpr int64_t kGeneratorGrain = 4096;
constexpr int64_t kLargestGrain = 1 << 19;
constexpr int64_t kMostRingBytes = 256 * kMiB;

// With very many threads, slots shrink so that the ring does not grow.
int64_t choose_grain() {
    const int64_t share = kMostRingBytes / (2 * size_of(DType::FP32) * Upload::most_threads());
    return std::clamp(share / kGeneratorGrain * kGeneratorGrain, kGeneratorGrain, kLargestGrain);
}

}  // namespace

StagingBuffer::~StagingBuffer() {
    if (pinned_) device_.unpin(memory_.get());
}

void StagingBuffer::pin() {
    if (pinned_) return;
    const char* error = device_.pin(memory_.get(), bytes_);
    pinned_ = !error;
    if (error)
        notice("CUDA would not pin {} of host memory ({}), so its copies are slower", format_bytes(bytes_), error);
}

void StagingBuffer::touch() const {
    parallel_ranges(bytes_, 16 * kMiB, [&](int64_t begin, int64_t end) { memset(data() + begin, 0, end - begin); });
}

int Upload::most_threads() { return std::max(thread_count(), 16); }

Upload::Route Upload::choose_route(Device& device, int64_t bytes, const TransferSettings& settings) {
    if (Device::is_host() || bytes == 0) return Route::InPlace;
    if (settings.staging == Staging::Auto) {
        return bytes <= settings.host_allowance() && !device.shares_host_memory() ? Route::Bulk : Route::Stream;
    }
    if (settings.staging == Staging::Bulk && bytes > available_host_memory()) {
        fail("--staging bulk needs {} of host memory, and {} is available; use --staging stream", format_bytes(bytes),
             format_bytes(available_host_memory()));
    }
    return settings.staging == Staging::Bulk ? Route::Bulk : Route::Stream;
}

Upload::Upload(Device& device, const ParameterLayout& layout, DType dtype, const TransferSettings& settings,
               const std::string& what, RangeSet held, RangeSet filled)
    : device_(device),
      layout_(layout),
      dtype_(dtype),
      held_(std::move(held)),
      filled_(std::move(filled)),
      grain_(choose_grain()),
      slot_elements_(grain_ + 1024),  // room for the remainder that cut() adds to a part, in whole pages
      route_(choose_route(device, filled_.size() * size_of(dtype), settings)),
      progress_(what, std::min(filled_.size(), layout.parameter_count()) * size_of(dtype)),
      threads_(most_threads()) {
    const int64_t staged = route_ == Route::Bulk ? filled_.size() : 2 * int64_t(threads_.size()) * slot_elements_;
    if (route_ != Route::InPlace) staging_.emplace(device, staged * size_of(dtype), "staging");
    // The threads need not wait for the CUDA context until they have something to send.
    allocated_ = std::async(std::launch::async, [this, what] {
        destination_ = DeviceBuffer(device_, held_.size() * size_of(dtype_), what.c_str());
        if (route_ == Route::Stream) staging_->pin();
    });
    if (route_ == Route::InPlace) allocated_.get();
}

Array Upload::current_slot(int thread) {
    return Array{staging_->data(), dtype_}.part((2 * thread + threads_[thread].current) * slot_elements_,
                                                slot_elements_);
}

void Upload::send_slot(int thread) {
    ThreadSlots& slots = threads_[thread];
    if (slots.places.size() == 0) return;
    allocated_.get();
    std::optional<CopyStream>& copy = slots.copies[slots.current];
    if (!copy) copy.emplace(device_);
    const Array to = destination_.as(dtype_).part(std::exchange(slots.places, {}));
    copy->upload(to.data, current_slot(thread).data, to.bytes());
    slots.current ^= 1;
    if (slots.copies[slots.current]) slots.copies[slots.current]->wait();
}

Array Upload::host_memory_for(const Range& range) {
    if (route_ != Route::Stream) return route_ == Route::Bulk ? on_host(range) : on_device(range);
    const int thread = thread_index();
    const int64_t place = held_.place_of(range.begin);
    Range& places = threads_[thread].places;
    if (place != places.end || places.size() + range.size() > slot_elements_) send_slot(thread);
    places = {places.size() == 0 ? place : places.begin, place + range.size()};
    return current_slot(thread).part(place - places.begin, range.size());
}

void Upload::write(const Range& piece, DType dtype, int64_t grain, const Fill& fill) {
    std::vector<std::byte>& unconverted = threads_[thread_index()].unconverted;
    for (const Range& part : cut(piece, grain)) {
        const Array to = host_memory_for(part);
        if (dtype != dtype_) unconverted.resize(std::max<size_t>(unconverted.size(), part.size() * size_of(dtype)));
        const Array values = dtype == dtype_ ? to : Array{unconverted.data(), dtype, part.size()};
        fill(values);
        if (dtype != dtype_) convert(to, values);
        progress_.advance(to.bytes());
    }
}

void Upload::generate(const Range& piece, const std::function<void(Span<float>)>& fill) {
    write(piece, DType::FP32, kGeneratorGrain, [&](const Array& values) {
        fill({reinterpret_cast<float*>(values.data), {values.count}});
    });
}

std::vector<Range> Upload::pin() {
    allocated_.get();
    for (const ParameterTensor& tensor : layout_.tensors()) {
        for (const Range& padding : filled_.intersect({tensor.values.end, tensor.padded_end})) {
            for (const Range& part : cut(padding, grain_))
                memset(host_memory_for(part).data, 0, part.size() * size_of(dtype_));
        }
    }
    for (int thread = 0; thread < int(threads_.size()); thread++) {
        send_slot(thread);
        for (std::optional<CopyStream>& copy : threads_[thread].copies) {
            if (copy) copy->wait();
        }
    }
    if (route_ != Route::Bulk) return {};
    staging_->pin();
    return filled_.ranges();
}

DeviceBuffer gather_shards(Comm& comm, DeviceBuffer array, DType dtype, const std::vector<Shard>& shards) {
    if (comm.group().alone()) return array;
    const ProcessGroup::Waiting waiting(comm.group());
    comm.all_gather(array.as(dtype), shards);
    comm.wait();
    comm.device().synchronize();
    comm.group().barrier();  // a rank that left now might still have data on its way to another
    return array;
}

Download::Download(Device* device, const ParameterLayout& layout, const Array& source, const RangeSet& held,
                   DType dtype)
    : layout_(layout), source_(source), held_(held), dtype_(dtype) {
    if (!device || Device::is_host()) return;
    staging_.emplace(*device, kBlockElements * size_of(source.dtype), "staging").pin();
    copy_.emplace(*device);
}

Array Download::read(const Range& indices) {
    std::vector<Array> parts;
    for (const Range& piece : layout_.pieces_at_indices(indices)) parts.push_back(held_.part_of(source_, piece));
    if (staging_) {
        Array staged{staging_->data(), source_.dtype, 0};
        for (const Array& part : parts) {
            copy_->download(staged.at(staged.count), part.data, part.bytes());
            staged.count += part.count;
        }
        copy_->wait();
        parts = {staged};
    }
    if (parts.size() == 1 && dtype_ == source_.dtype) return parts[0];

    converted_.resize(indices.size() * size_of(dtype_));
    Array result{converted_.data(), dtype_, 0};
    for (const Array& part : parts) {
        convert({result.at(result.count), dtype_}, part);
        result.count += part.count;
    }
    return result;
}

}  // namespace llmc
