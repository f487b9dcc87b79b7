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

    // Calls use(logits, chunk) for each chunk. chunk(tensor) is those rows of a tensor.
    template <class Use>
    void for_each_chunk(Use use) const {
        for (int64_t first = 0; first < count; first += t.logits.shape[0]) {
            const ProfiledRange range("head");
            const Out<2> logits = t.logits.slice(0, std::min(t.logits.shape[0], count - first));
            const auto chunk = [&](auto tensor) { return tensor.slice(first, logits.shape[0]); };
            if (t.ops) t.ops->linear(logits, chunk(x), {t.matrix(weight), {}});
            use(logits, chunk);
        }
    }

    Tape& t;
    Parameter weight;
    In<2> x;
    const TargetRows kept{t.batch};
    const int64_t count = kept.gathers ? int64_t(kept.rows.size()) : t.N;
    Buffer gathered;
};

std::vector<float> Head::losses() {
    Tape& t = tape_;
    const Rows rows(*this);
    if (!t.ops) return {};
    rows.for_each_chunk([&](Out<2> logits, auto chunk) {
        t.ops->cross_entropy(chunk(t.losses), logits, chunk(t.targets), t.shape.vocabulary);
    });
    return rows.kept.spread(download_floats(*t.place.device, t.losses.data, rows.count));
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
    Gradient d = t.derivative_of(x_);
    d->buffer = t.borrow(x_.width);
    const Out<2> dx = t.view(*d);
    rows.for_each_chunk([&](Out<2> logits, auto chunk) {
        const Grad<2> dweight = t.gradient<2>(weight_);
        if (!t.ops) return;
        t.ops->cross_entropy_with_gradient(chunk(t.losses), logits, chunk(t.targets), t.shape.vocabulary, scale);
        t.ops->linear_backward(chunk(dx), dweight, logits, chunk(rows.x), t.matrix(weight_));
    });
    if (t.ops) t.ops->add_sum(t.training->loss_total, t.losses.slice(0, rows.count));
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
