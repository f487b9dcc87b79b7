// The gradients of a step. They are summed over its micro-batches, and over the ranks while the backward pass goes on.
#pragma once
#include <deque>

#include "llmc/ops.h"
#include "llmc/optim/offload.h"

namespace llmc {

struct MicroBatch {
    RoundingKey rounding;
    bool first = true, last = true;  // of its step
    bool rehearsal = false;          // one rank runs it alone, and sends nothing
    Dropout dropout{};

    static MicroBatch for_tuning() { return {{}, false, false, true}; }
};

class Gradients {
public:
    // With a ring, the sums lie in `host_sums`, and a bucket's are on the device only while they are added to.
    Gradients(Comm& comm, Ops& ops, const Sharding& sharding, DType dtype, OffloadRing* ring, const Array& host_sums);
    ~Gradients();

    // What the optimizer reads, after the last micro-batch.
    const Array& sums() const { return sums_; }

    // Starts a backward pass.
    void start(const MicroBatch& micro);

    // Where that pass is to add the tensor's gradient.
    template <int Rank>
    Grad<Rank> of(const ParameterTensor& tensor) const {
        return {place_of(tensor.values.begin),
                sums_.dtype,
                tensor.shape<Rank>(),
                micro_.rounding.with(RoundedBuffer::Gradients),
                tensor.first_index,
                micro_.first || uses_send_buffers()};
    }

    // The backward pass has finished this layer, or everything. A bucket is sent as soon as it is complete.
    static constexpr int64_t kEverything = -1;
    void finished(int64_t layer);

    // Adds this rank's part of the squared norm. The parts of all ranks cover each gradient once.
    void add_squares(Span<double> total) const;

    // What the device holds of them, for the memory plan.
    static int64_t device_elements(const Sharding& sharding, bool offloaded);

private:
    bool uses_send_buffers() const { return sharding_.stage() == 2; }
    Range places_of(size_t bucket) const;
    Array sums_on_device(size_t bucket) const;
    void bring_in(size_t bucket);
    void put_away(size_t bucket);
    void add_squares_of(Span<double> total, size_t bucket) const;
    Array bucket_array(size_t bucket) const;
    std::byte* place_of(int64_t offset) const;
    void send(size_t bucket);
    void receive_oldest();

    Comm& comm_;
    Ops& ops_;
    const Sharding& sharding_;
    OffloadRing* ring_;
    DeviceBuffer sum_memory_, send_memory_;  // with a ring, sum_memory_ has the first bucket only
    DeviceBuffer squares_;                   // with a ring, of the buckets that have left the device
    Array sums_;
    MicroBatch micro_;
    size_t bucket_ = 0;             // the one that the backward pass is in
    std::deque<size_t> in_flight_;  // at most two buckets
};

}  // namespace llmc
