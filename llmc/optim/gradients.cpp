#include "llmc/optim/gradients.h"

namespace llmc {

// They are zeroed once, for the padding and for the positions past T. Every sum begins by overwriting the rest.
Gradients::Gradients(Comm& comm, Ops& ops, const Sharding& sharding, DType dtype, OffloadRing* ring,
                     const Array& host_sums)
    : comm_(comm),
      ops_(ops),
      sharding_(sharding),
      ring_(ring),
      sum_memory_(zeros(comm.device(),
                        (ring ? sharding.buckets()[0].range.size() : sharding.gradients().size()) * size_of(dtype),
                        "the gradients")),
      send_memory_(zeros(comm.device(), sharding.send_buffer_elements() * size_of(dtype), "the gradients' buckets")),
      squares_(comm.device(), ring ? sizeof(double) : 0, "the gradients' norm"),
      sums_(ring ? host_sums : sum_memory_.as(dtype)) {}

int64_t Gradients::device_elements(const Sharding& sharding, bool offloaded) {
    if (!offloaded) return sharding.most_gradient_elements() + sharding.send_buffer_elements();
    return sharding.buckets()[0].range.size() + sharding.send_buffer_elements();
}

// A collective must not outlive its memory, even while an error unwinds. Its own error would only hide that one.
Gradients::~Gradients() {
    try {
        comm_.wait();
    } catch (const Error&) {
    }
}

void Gradients::start(const MicroBatch& micro) {
    while (!in_flight_.empty()) receive_oldest();
    micro_ = micro;
    bucket_ = sharding_.buckets().size() - 1;
    if (ring_) comm_.device().zero(squares_.data(), squares_.bytes());
    if (!uses_send_buffers()) bring_in(bucket_);
}

// Where sums_ has this rank's part of the bucket. It may be empty.
Range Gradients::places_of(size_t bucket) const {
    const RangeSet& held = sharding_.gradients();
    const std::vector<Range> parts = held.intersect(sharding_.buckets()[bucket].range);
    return parts.empty() ? Range{} : Range{held.place_of(parts[0].begin), held.place_of(parts.back().end - 1) + 1};
}

// The first bucket stays on the device, because the embedding gets gradients at both ends of the backward pass.
Array Gradients::sums_on_device(size_t bucket) const {
    if (!ring_) return sums_.part(places_of(bucket));
    return {bucket == 0 ? sum_memory_.data() : ring_->slot(bucket), sums_.dtype, places_of(bucket).size()};
}

void Gradients::bring_in(size_t bucket) {
    if (!ring_ || bucket == 0) return;
    const Array on_device = sums_on_device(bucket);
    if (!micro_.first) return ring_->acquire(bucket, {{sums_.part(places_of(bucket)), on_device.data}});
    ring_->acquire(bucket, {});
    comm_.device().zero(on_device.data, on_device.bytes());  // for the padding, which nothing overwrites
}

// The squares are taken now, so that the gradients need not come back for the norm.
void Gradients::put_away(size_t bucket) {
    if (!ring_ || (bucket == 0 && (!micro_.last || !sum_memory_.data()))) return;
    if (micro_.last) add_squares_of(Arena(squares_.data()).take<double>(1), bucket);
    ring_->release(bucket, {{sums_.part(places_of(bucket)), sums_on_device(bucket).data}});
}

// Where the backward pass writes the bucket.
Array Gradients::bucket_array(size_t bucket) const {
    if (!uses_send_buffers()) return sums_on_device(bucket);
    const Range& range = sharding_.buckets()[bucket].range;
    return send_memory_.as(sums_.dtype).part(sharding_.send_buffer_of(bucket), range.size());
}

std::byte* Gradients::place_of(int64_t offset) const {
    const size_t bucket = sharding_.bucket_at(offset);
    return bucket_array(bucket).at(offset - sharding_.buckets()[bucket].range.begin);
}

void Gradients::finished(int64_t layer) {
    if (layer != sharding_.buckets()[bucket_].first_layer) return;
    const bool is_empty = sharding_.buckets()[bucket_].range.size() == 0;  // adapters have nothing before the layers
    const bool sends =
        sharding_.world().size > 1 && !is_empty && !micro_.rehearsal && (micro_.last || uses_send_buffers());
    if (sends) send(bucket_);
    if (sends && (uses_send_buffers() || ring_)) in_flight_.push_back(bucket_);
    if (!sends && !uses_send_buffers()) put_away(bucket_);
    if (layer >= 0) {
        bucket_--;
        if (in_flight_.size() > 1) receive_oldest();  // the next bucket needs its buffer
        if (!uses_send_buffers()) bring_in(bucket_);
    } else if (micro_.last) {
        while (!in_flight_.empty()) receive_oldest();
        comm_.wait();
        if (ring_) ring_->drain();
    }
}

void Gradients::add_squares_of(Span<double> total, size_t bucket) const {
    const Array sums = sums_on_device(bucket);
    for (const Range& range : sharding_.owned().intersect(sharding_.buckets()[bucket].range)) {
        const int64_t place = sharding_.gradients().place_of(range.begin) - places_of(bucket).begin;
        ops_.add_sum_of_squares(total, sums.part(place, range.size()));
    }
}

// The buckets are added in the backward pass's order either way, so that offloading changes no bit of the norm.
void Gradients::add_squares(Span<double> total) const {
    if (!ring_) {
        for (size_t bucket = sharding_.buckets().size(); bucket-- > 0;) add_squares_of(total, bucket);
        return;
    }
    double before = 0, squares = 0;
    comm_.device().download(&before, total.data, sizeof before);
    comm_.device().download(&squares, squares_.data(), sizeof squares);
    squares += before;
    comm_.device().upload(total.data, &squares, sizeof squares);
}

void Gradients::send(size_t bucket) {
    if (sharding_.stage() == 0) return comm_.all_reduce(bucket_array(bucket));
    const int64_t start = sharding_.buckets()[bucket].range.begin;
    std::vector<Shard> shards = sharding_.buckets()[bucket].shards;
    for (Shard& shard : shards) shard.range = {shard.range.begin - start, shard.range.end - start};
    comm_.reduce_scatter(bucket_array(bucket), shards);
}

// Waits for a bucket's collective. If it was in a send buffer, adds this rank's shards of it to the sums.
void Gradients::receive_oldest() {
    const size_t bucket = in_flight_.front();
    in_flight_.pop_front();
    comm_.wait(in_flight_.empty());
    if (uses_send_buffers()) {
        bring_in(bucket);
        const RoundingKey key = micro_.rounding.with(RoundedBuffer::ReducedGradients);
        for (const Range& range : sharding_.owned().intersect(sharding_.buckets()[bucket].range)) {
            std::byte* sum =
                sums_on_device(bucket).at(sharding_.owned().place_of(range.begin) - places_of(bucket).begin);
            ops_.add_gradient({sum, sums_.dtype, {range.size()}, key, range.begin, micro_.first},
                              {place_of(range.begin), sums_.dtype, range.size()});
        }
    }
    put_away(bucket);
}

}  // namespace llmc
