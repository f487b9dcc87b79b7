#include "llmc/model/head.h"

#include "llmc/data/target_rows.h"
#include "llmc/model/tape.h"

namespace llmc {

// A chunk has the size of 16,384 rows of GPT-2's logits at most, which is 1.5 GiB in BF16.
std::array<int64_t, 2> Head::logits_shape(const ModelShape& shape, int64_t N) {
    constexpr int64_t kMostRows = 16384, kMostValues = kMostRows * 50304, kRowsInATile = 256;
    const int64_t columns = round_up(shape.padded_vocabulary, 8);
    return {std::min({N, kMostRows, kMostValues / columns / kRowsInATile * kRowsInATile}), columns};
}

Head::Head(Pass& pass, Activation x, Parameter weight) : tape_(pass.tape()), x_(value_of(x)), weight_(weight) {
    tape_.require_shape(weight, tape_.logits.shape[1], x_.width);
}

// The rows of x that have a target, with those targets on the device.
struct Head::Rows {
    explicit Rows(const Head& head) : t(head.tape_), weight(head.weight_), x(t.read(head.x_)) {
        const std::vector<int32_t>& targets = kept.gathers ? kept.targets : t.batch.targets;
        if (t.ops) t.place.device->upload(t.targets.data, targets.data(), count * int64_t{sizeof(int32_t)});
        if (!kept.gathers) return;
        gathered = t.borrow(x.shape[1]);
        const Out<2> some = t.rows_in(gathered, x.shape[1]).slice(0, count);
        if (t.ops) t.ops->gather_rows(some, x, kept.rows);
        x = some;
    }

    // Calls use(the memory for its logits, chunk) for each chunk. chunk(tensor) is those rows of a tensor.
    template <class Use>
    void for_each_chunk(Use use) {
        for (int64_t first = 0; first < count; first += t.logits.shape[0]) {
            const ProfiledRange range("head");
            const Out<2> logits = t.logits.slice(0, std::min(t.logits.shape[0], count - first));
            const auto chunk = [&](auto tensor) { return tensor.slice(first, logits.shape[0]); };
            use(logits, chunk);
        }
    }

    // At each of the batch's inputs. This waits for the device.
    std::vector<float> cross_entropies() {
        for_each_chunk([&](Out<2> logits, auto chunk) {
            t.ops->linear(logits, chunk(x), {t.matrix(weight), {}});
            t.ops->cross_entropy(chunk(t.losses), logits, chunk(t.targets), t.shape.vocabulary);
        });
        has_logits = count <= t.logits.shape[0];
        return kept.spread(download_floats(*t.place.device, t.losses.data, count));
    }

    // Adds the pairs' losses to the total, and returns the weight of each row's cross-entropy in their gradient.
    std::vector<float> weigh_pairs() {
        const std::vector<float> losses = cross_entropies();
        std::vector<float> weights(t.N), pair_losses;
        for (const Pair& pair : t.batch.pairs) {
            const PairLoss one(pair, losses, t.training->beta);
            std::fill(weights.begin() + pair.begin, weights.begin() + pair.middle, float(one.weight));
            std::fill(weights.begin() + pair.middle, weights.begin() + pair.end, float(-one.weight));
            pair_losses.push_back(float(one.loss));
            t.training->preference_total->add(one.preferences);
        }
        const Span<float> on_device = t.losses.slice(0, int64_t(pair_losses.size()));
        t.place.device->upload(on_device.data, pair_losses.data(), on_device.bytes());
        t.ops->add_sum(t.training->loss_total, on_device);
        return kept.gather(std::move(weights));
    }

    Tape& t;
    Parameter weight;
    In<2> x;
    const TargetRows kept{t.batch};
    const int64_t count = kept.gathers ? int64_t(kept.rows.size()) : t.N;
    Buffer gathered;
    bool has_logits = false;  // one chunk holds them all, and they are made
};

std::vector<float> Head::losses() {
    Rows rows(*this);
    return tape_.ops ? rows.cross_entropies() : std::vector<float>();
}

// Each chunk of logits turns into its own gradient, softmax(logits) - onehot(target), in place.
Gradient Head::backward(float scale) {
    Tape& t = tape_;
    t.read(x_);
    t.in_backward = true;
    t.layer_end = t.values.size();
    if (t.ops) t.pass_range.emplace("backward");
    if (t.ops) t.training->gradients->start(t.training->micro);

    Rows rows(*this);
    const bool of_pairs = !t.batch.pairs.empty();
    const std::vector<float> row_weights = of_pairs ? rows.weigh_pairs() : std::vector<float>();
    Gradient d = t.derivative_of(x_);
    d->buffer = t.borrow(x_.width);
    const Out<2> dx = t.view(*d);
    rows.for_each_chunk([&](Out<2> logits, auto chunk) {
        const Grad<2> dweight = t.gradient<2>(weight_);
        if (!t.ops) return;
        const OutputLayer o{chunk(t.losses),  chunk(dx),          dweight, logits, chunk(rows.x), t.matrix(weight_),
                            chunk(t.targets), t.shape.vocabulary, scale};
        if (!of_pairs) return t.ops->output_layer(o);
        if (!rows.has_logits) t.ops->linear(logits, o.x, {o.w, {}});
        t.ops->cross_entropy_with_gradient(o.losses, logits, o.targets, o.V, scale,
                                           chunk(Span<const float>{row_weights.data(), {rows.count}}).data);
        t.ops->linear_backward(o.dx, dweight, logits, o.x, o.w);
    });
    if (t.ops && !of_pairs) t.ops->add_sum(t.training->loss_total, t.losses.slice(0, rows.count));
    t.drop(x_);
    if (!rows.kept.gathers) return d;
    std::swap(d->buffer, rows.gathered);
    if (t.ops) t.ops->gather_rows(t.view(*d), dx, rows.kept.places);  // the skipped rows get zeros
    t.memory.give_back(rows.gathered);
    return d;
}

// A generating pass is one prompt, or one token for each sequence.
void Head::predict() {
    Tape& t = tape_;
    const In<2> x = t.read(x_);
    if (t.ops) t.ops->linear(t.logits, x.slice(t.N - t.batch.B, t.batch.B), {t.matrix(weight_), {}});
}

}  // namespace llmc
