#include "llmc/model/tape.h"

#include <cmath>

#include "llmc/model/documents.h"
#include "llmc/model/head.h"

namespace llmc {

Tape::Tape(const PassPlace& place, const Batch& batch, std::optional<Training> training_,
           std::optional<Generating> generating_)
    : place(place), batch(batch), training(training_), generating(generating_) {
    const auto words = [&](int64_t in_a_row) { return reinterpret_cast<int32_t*>(memory.keep(4 * in_a_row).data); };
    tokens = {words(1), {batch.B, batch.T}};
    targets = {words(1), {N}};
    losses = {reinterpret_cast<float*>(words(1)), {N}};
    const Span<int32_t> table{words(kDocumentTableWords), {kDocumentTableWords * N}};
    logits.shape = Head::logits_shape(shape, generating ? batch.B : N);
    logits.data = reinterpret_cast<floatX*>(memory.take(logits.bytes()));
    if (training) contributions.resize(place.layout.tensors().size());
    if (!ops) return;

    place.device->upload(tokens.data, batch.inputs.data(), tokens.bytes());
    if (generating && !generating->prompted_sequence) {
        place.device->upload(table.data, batch.positions.data(), tokens.bytes());
        positions = table.data;
    } else {
        documents = upload_documents(*place.device, table, batch);
        positions = documents.positions;
    }
    pass_range.emplace("forward");
}

Value& Tape::record(Value value) {
    value.index = int64_t(values.size());
    value.feeds_fp8 = value.feeds_fp8 && training && training->fp8;
    if (value.feeds_fp8) value.amax = new_amax();
    return values.emplace_back(std::move(value));
}

Value& Tape::record_statistics(int64_t floats, Recompute dropped_from) {
    return record({Op::Statistics, floats * int64_t{sizeof(float) / sizeof(floatX)}, nullptr, {}, dropped_from});
}

OperandOut Tape::write(Value& value) {
    const bool kept = training && !in_backward && training->recompute < value.dropped_from;
    if (!value.buffer) value.buffer = kept ? memory.keep(value.width * int64_t{sizeof(floatX)}) : borrow(value.width);
    return {rows_in(value.buffer, value.width), value.amax, 2 * value.index};
}

OperandOut Tape::read(Value& value) {
    if (!value.buffer) value.compute();
    return write(value);
}

OperandOut Tape::view(const Derivative& d) const {
    const Derivative& owner = d.same_as ? *d.same_as : d;
    return {rows_in(owner.buffer, d.of->width), owner.amax, 2 * d.of->index + 1};
}

HeadTransform Tape::head_transform(const Value* norm, bool rotates) const {
    HeadTransform transform{{batch.B, batch.T, shape.heads, shape.head_size(), shape.key_heads()}, positions};
    if (rotates) transform.rotations = place.rotations;
    if (!norm) return transform;
    transform.q_gain = weights<1>(norm->parameters[0]);
    transform.k_gain = weights<1>(norm->parameters[1]);
    transform.epsilon = norm->epsilon;
    return transform;
}

Adapter Tape::adapter(const Value& y) const {
    const auto weights_of = [&](const ParameterTensor& tensor) {
        return In<2>{reinterpret_cast<const floatX*>(place.adapters->weights.at(tensor.values.begin)),
                     tensor.shape<2>()};
    };
    const ParameterTensor& b = adapter_tensor(y, 1);
    return {weights_of(adapter_tensor(y, 0)), weights_of(b), b.spec.parts[0] > 0 ? b.spec.parts : Parts{b.rows},
            place.adapters->scale};
}

std::string Tape::describe(const Value& value) const {
    constexpr const char* kNames[] = {"embed",  "x +=",    "layernorm", "rmsnorm",   "linear",    "gelu",
                                      "swiglu", "qk_norm", "rope",      "attention", "statistics"};
    const std::string name = kNames[int(value.op)];
    return value.parameters[0] ? name + " with " + tensor(value.parameters[0]).name() : name;
}

void Tape::require_width(const Value& x, int64_t width, const std::string& reader) const {
    if (x.width == width) return;
    fail("in the forward pass, {} takes rows of {} values, and is given the {} of {}; check the table and that line",
         reader, width, x.width, describe(x));
}

void Tape::require_shape(Parameter p, int64_t rows, int64_t columns) const {
    if (!p || (tensor(p).rows == rows && tensor(p).columns == columns)) return;
    fail("the table gives {} the shape {} x {}, and the forward pass needs {} x {}; change one of the two",
         tensor(p).name(), tensor(p).rows, tensor(p).columns, rows, columns);
}

Value& value_of(Activation x) {
    if (!x.value) fail("an op is given an activation that no op has written; assign it in the forward pass first");
    return *x.value;
}

std::vector<float> rotation_table(const std::vector<float>& frequencies, int64_t positions) {
    std::vector<float> table;
    for (int64_t position = 0; position < positions; position++) {
        for (const float frequency : frequencies)
            table.insert(table.end(), {cosf(float(position) * frequency), sinf(float(position) * frequency)});
    }
    return table;
}

Pass::Pass(const PassPlace& place, const Batch& batch) : tape_(new Tape(place, batch, {}, {})) {}
Pass::Pass(const PassPlace& place, const Batch& batch, const Training& training)
    : tape_(new Tape(place, batch, training, {})) {}
Pass::Pass(const PassPlace& place, const Batch& batch, const Generating& generating)
    : tape_(new Tape(place, batch, {}, generating)) {}
Pass::~Pass() = default;

std::vector<float> Pass::next_logits(const std::function<Head()>& forward) {
    Tape& t = *tape_;
    const auto predict = [&, unused = t.memory] {
        t.memory = unused;
        t.values.clear();
        t.layer = -1;
        t.layer_begin = t.dropouts = t.attentions = 0;
        forward().predict();
    };
    // Every token after the prompt runs the same ops on the same memory, so a GPU can launch them all in one call.
    t.generating->prompted_sequence ? predict() : t.ops->replay(t.logits, predict);
    std::vector<float> logits = download_floats(*t.place.device, t.logits.data, t.logits.size());
    const int64_t V = t.shape.vocabulary;
    for (int64_t row = 1; row < t.batch.B; row++)
        memmove(&logits[row * V], &logits[row * t.logits.shape[1]], V * sizeof(float));
    logits.resize(t.batch.B * V);
    return logits;
}

}  // namespace llmc
