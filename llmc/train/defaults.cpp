// How a story is built and trained unless it says otherwise. train_gpt2.cu spells the same out, with its reasons.
#include <cmath>

#include "llmc/base/parallel.h"
#include "llmc/random/jump_ahead.h"
#include "llmc/random/normal.h"
#include "llmc/train/session.h"

namespace llmc {
namespace {

// Runs fill(task) on that many threads, and returns the array once it is on the device.
DeviceBuffer fill_and_upload(Upload& upload, ProcessGroup& group, int64_t tasks, [[maybe_unused]] int threads,
                             const std::function<void(int64_t)>& fill) {
    LoopErrors errors;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < tasks; task++) errors.guard([&] { fill(task); });
    group.share_errors<DamagedFile>([&] { errors.rethrow(); });
    const std::vector<Range> filled = upload.pin();
    CopyStream copy(upload.device());
    for (const Range& range : filled)
        copy.upload(upload.on_device(range).data, upload.on_host(range).data, upload.on_host(range).bytes());
    copy.wait();
    return upload.take_array();
}

void train_step(Replica& replica, Session& session) {
    session.begin_step();
    const auto tokens = double(session.tokens_per_step());
    for (int64_t i = 0; i < session.micro_batches(); i++) {
        const auto [batch, micro] = session.micro_batch(i);
        replica.forward_and_backward(batch, micro, 1 / float(tokens));
    }
    const auto [losses, squares] = session.sum_over_ranks(replica.take_losses_and_squared_gradients());
    const auto targets = double(session.targets_in_step());
    const auto norm = float(tokens / targets * std::sqrt(squares));
    if (session.accepts_update(float(losses / targets), norm)) {
        const Options& o = session.options();
        const auto clip = float(o.clip), scale = float(tokens / targets) * (clip > 0 && norm > clip ? clip / norm : 1);
        const auto correction = [&](double beta) { return 1 / (1 - powf(float(beta), float(session.step() + 1))); };
        replica.update({session.learning_rate(), float(o.weight_decay), scale, float(o.beta1), float(o.beta2),
                        float(o.epsilon), correction(o.beta1), correction(o.beta2), session.rounding()});
    }
    session.end_step();
}

}  // namespace

DeviceBuffer draw_weights(Comm& comm, const ParameterLayout& layout, uint32_t seed, DType dtype,
                          const TransferSettings& transfer) {
    const auto [rank, ranks] = comm.group().world();
    const std::vector<Range> rest = layout.pieces_outside_layers(1 << 23);
    const std::vector<Shard> shards = deal_out(layout, rest, ranks);
    Upload upload(comm.device(), layout, dtype, transfer, "drawing the weights", RangeSet(layout.all()),
                  RangeSet(shards, rank));
    const Mt19937Stream stream(seed);
    const int64_t L = layout.shape().layers;
    const auto draw = [&, rank = rank, ranks = ranks](int64_t task) {
        if (task % ranks != rank) return;
        const Range range = task < L ? layout.layer(task) : rest[task - L];
        Mt19937 rng = stream.at(layout.draws_before(range.begin));
        for (const Range& piece : layout.pieces(range)) {
            const ParameterTensor& tensor = layout.tensor_at(piece.begin);
            const Range random = piece.intersect(tensor.drawn);
            upload.generate(random, [&](Span<float> out) { fill_normal(out, rng, tensor.spec.init.sigma); });
            upload.generate({random.end, piece.end},
                            [&](Span<float> out) { std::fill_n(out.data, out.size(), tensor.spec.init.value); });
        }
    };
    return gather_shards(comm, fill_and_upload(upload, comm.group(), L + int64_t(rest.size()), thread_count(), draw),
                         dtype, shards);
}

DeviceBuffer load_array(Comm& comm, const Sharding& sharding, const StoredArray& stored, DType dtype,
                        const TransferSettings& transfer, const char* what, bool sharded) {
    const std::vector<Shard> shards = sharded ? sharding.shards() : shards_to_read(sharding, stored);
    const RangeSet mine(shards, comm.group().rank());
    Upload upload(comm.device(), sharding.layout(), dtype, transfer, what, sharded ? mine : sharding.all(), mine);
    StoredBlocks blocks(sharding.layout(), stored, mine);
    const auto read = [&](int64_t block) {
        StoredBlocks::Reader file(blocks, block);
        for (const Range& piece : blocks[block].pieces) {
            file.skip_to(sharding.layout().index_of(piece.begin));
            upload.write(piece, blocks[block].section->dtype, [&](const Array& values) { file.read(values); });
        }
        file.verify_checksum();
    };
    DeviceBuffer array = fill_and_upload(upload, comm.group(), int64_t(blocks.size()), blocks.threads(), read);
    return sharded ? std::move(array) : gather_shards(comm, std::move(array), dtype, shards);
}

void train_to_the_end(Replica& replica, Session& session) {
    for (; !session.diverged(); train_step(replica, session)) {
        if (session.time_to_validate()) session.validate();
        if (session.time_to_save()) session.save();
        if (session.time_to_sample()) session.sample();
        if (session.finished()) return;
    }
}

}  // namespace llmc
