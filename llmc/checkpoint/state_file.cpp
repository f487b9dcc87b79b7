#include "llmc/checkpoint/state_file.h"

#include <algorithm>

#include "llmc/checkpoint/manifest.h"

namespace llmc {
namespace {

// Version 2 differs only in that ranks past 0 have no model checksums. A rank alone still writes version 1.
constexpr int32_t kOneRankVersion = 1, kStateVersion = 2;
constexpr int64_t kMostManifestBytes = 256 * kMiB, kMostCount = 2000000000, kMostRanges = 1 << 20;

// How the header begins. This much stays in every version, so that damage is never taken for a newer format.
struct Preamble {
    int32_t magic, version;
    int64_t manifest_offset, manifest_bytes;
    uint64_t checksum;  // of the header with this field 0, then the manifest
};

BinHeader with_preamble(BinHeader header, const Preamble& preamble) {
    memcpy(header.data(), &preamble, sizeof preamble);
    return header;
}

uint64_t checksum_with_manifest(const BinHeader& header, Preamble preamble, const std::string& manifest) {
    preamble.checksum = 0;
    return Checksum()
        .add(with_preamble(header, preamble).data(), kHeaderBytes)
        .add(manifest.data(), int64_t(manifest.size()))
        .value();
}

constexpr const char* kDescriptorKey = "shape.descriptor";
constexpr std::pair<const char*, int64_t ModelShape::*> kShapeKeys[] = {
    {"shape.layers", &ModelShape::layers},         {"shape.channels", &ModelShape::channels},
    {"shape.heads", &ModelShape::heads},           {"shape.context", &ModelShape::context},
    {"shape.vocabulary", &ModelShape::vocabulary}, {"shape.padded_vocabulary", &ModelShape::padded_vocabulary}};

std::vector<uint64_t> bits_of(const std::vector<float>& values) {
    std::vector<uint64_t> words(values.size());
    for (size_t i = 0; i < words.size(); i++) words[i] = bit_cast<uint32_t>(values[i]);
    return words;
}

std::vector<float> read_window(const Manifest& m, const char* key) {
    std::vector<float> values;
    for (const uint64_t word : m.words(key)) values.push_back(bit_cast<float>(uint32_t(word)));
    if (values.size() > GuardHistory::kWindow) m.refuse(key);
    return values;
}

void write_record(Manifest& m, const RunRecord& r) {
    m.add("step", r.step);
    m.add("evaluated", int64_t(r.evaluated));
    m.add_words("guard.losses", bits_of(r.guard.losses));
    m.add_words("guard.norms", bits_of(r.guard.norms));
    m.add("guard.non_finite_steps", r.guard.non_finite_steps);
    for (const std::string& setting : r.settings) m.add("setting", setting);
    m.add("schedule.warms_up", int64_t(r.warms_up));
    m.add("working_folder", r.working_folder);
    m.add("machine", r.machine);
    m.add("settled.ranks", r.chosen.ranks);
    m.add("settled.batch", r.chosen.B);
    m.add("settled.recompute", r.chosen.recompute);
    m.add("settled.zero_stage", r.chosen.zero_stage);
    m.add("tuning.for", r.tuning.made_for);
    m.add("tuning.choices", r.tuning.choices);
    m.add("validation.rows", r.validation_rows);
    m.add("order.batch", r.order.B);
    m.add("order.seq_len", r.order.T);
    m.add("order.ranks", r.order.ranks);
    m.add("order.seed", r.order.seed);
    m.add("order.shuffle", int64_t(r.order.shuffle));
    m.add("order.tokens_per_step", r.order.tokens_per_step);
    m.add("order.first_step", r.order.first_step);
    m.add("order.split_rule", int64_t(r.order.split_rule));
    m.add_words("order.shards", r.shards);
    std::vector<uint64_t> sources;
    for (const MixSource& s : r.order.sources)
        sources.insert(sources.end(), {s.fingerprint, bit_cast<uint64_t>(s.weight), uint64_t(s.drawn_before)});
    if (!sources.empty()) m.add_words("order.sources", sources);
}

// A pair is two words: its key, and its two scores with the chosen answer's in the low half.
void write_reference(Manifest& m, const ReferenceScores& reference) {
    if (reference.entries.empty()) return;
    std::vector<uint64_t> words;
    for (const auto& [key, scores] : reference.entries) {
        const uint64_t low = bit_cast<uint32_t>(scores.chosen), high = bit_cast<uint32_t>(scores.rejected);
        words.insert(words.end(), {key, high << 32 | low});
    }
    m.add("reference.step", reference.step);
    m.add_words("reference.scores", words);
}

ReferenceScores read_reference(const Manifest& m, int64_t step) {
    if (!m.has("reference.step")) return {};
    ReferenceScores reference{m.number("reference.step", 0, step), {}};
    const std::vector<uint64_t> words = m.words("reference.scores");
    for (size_t i = 0; i + 2 <= words.size(); i += 2) {
        if (i > 0 && words[i] <= words[i - 2]) m.refuse("reference.scores");
        const auto low = uint32_t(words[i + 1]), high = uint32_t(words[i + 1] >> 32);
        reference.entries.push_back({words[i], {bit_cast<float>(low), bit_cast<float>(high)}});
    }
    return reference;
}

RunRecord read_record(const Manifest& m) {
    RunRecord r;
    r.step = m.number("step", 0, kMostCount);
    r.evaluated = m.number("evaluated", 0, 1) == 1;
    r.guard = {read_window(m, "guard.losses"), read_window(m, "guard.norms"),
               m.number("guard.non_finite_steps", 0, kMostCount)};
    r.settings = m.all("setting");
    r.warms_up = m.has("schedule.warms_up") && m.number("schedule.warms_up", 0, 1) == 1;
    r.working_folder = m.text("working_folder");
    r.machine = m.text("machine");
    if (m.has("settled.ranks")) {
        r.chosen = {m.number("settled.ranks", 1, kMostRanks), m.number("settled.batch", 1, 1 << 26),
                    m.number("settled.recompute", 0, 3)};
        r.tuning = {m.text("tuning.for"), m.text("tuning.choices")};
    }
    if (m.has("settled.zero_stage")) r.chosen.zero_stage = m.number("settled.zero_stage", 0, 2);
    if (m.has("validation.rows")) r.validation_rows = m.number("validation.rows", 0, INT64_MAX >> 21);
    DataOrder& order = r.order;
    order.tokens_per_step = m.number("order.tokens_per_step", 1, kMostCount);
    order.T = m.number("order.seq_len", 1, order.tokens_per_step);
    order.B = m.number("order.batch", 1, order.tokens_per_step / order.T);
    order.ranks = m.number("order.ranks", 1, std::min(order.tokens_per_step / order.T / order.B, kMostRanks));
    order.seed = m.number("order.seed", 0, UINT32_MAX);
    order.shuffle = m.number("order.shuffle", 0, 1) == 1;
    order.first_step = m.number("order.first_step", 0, r.step);
    order.split_rule = m.has("order.split_rule") ? SplitRule(m.number("order.split_rule", 1, 2)) : SplitRule::AsMatched;
    r.shards = m.words("order.shards");
    const std::vector<uint64_t> sources = m.has("order.sources") ? m.words("order.sources") : std::vector<uint64_t>();
    for (size_t i = 0; i + 3 <= sources.size(); i += 3) {
        const MixSource source{sources[i], bit_cast<double>(sources[i + 1]), int64_t(sources[i + 2])};
        if (!(source.weight > 0 && source.weight < 1e300) || sources[i + 2] > INT64_MAX / 2) m.refuse("order.sources");
        order.sources.push_back(source);
    }
    r.reference = read_reference(m, r.step);
    return r;
}

Manifest read_manifest(const File& file, int64_t& offset) {
    const char* path = file.path().c_str();
    const BinHeader header = read_header(file, Magic::State, "restore it from a copy");
    Preamble preamble{};
    memcpy(&preamble, header.data(), sizeof preamble);
    offset = preamble.manifest_offset;
    if (offset < kHeaderBytes || offset > INT64_MAX / 2 || preamble.manifest_bytes < 0 ||
        preamble.manifest_bytes > kMostManifestBytes) {
        fail("'{}' is damaged: its header places {} bytes at offset {}; restore it from a copy", path,
             preamble.manifest_bytes, offset);
    }
    check_file_size(file, offset + preamble.manifest_bytes);
    std::string bytes(preamble.manifest_bytes, '\0');
    file.read_at(offset, bytes.data(), preamble.manifest_bytes);
    if (checksum_with_manifest(header, preamble, bytes) != preamble.checksum) {
        fail("'{}' is damaged: its header and manifest do not match their checksum; restore it from a copy", path);
    }
    if (preamble.version < kOneRankVersion || preamble.version > kStateVersion) {
        throw NewerFormat(
            fmt::format("'{}' has state format version {}, and this release reads up to {}; use a newer release", path,
                        preamble.version, kStateVersion));
    }
    return {bytes, file.path()};
}

ModelChecksums read_model_checksums(const Manifest& m, int64_t parameters) {
    const std::vector<uint64_t> header = m.words("model.header_checksum"), blocks = m.words("model.checksums");
    if (header.size() != 1) m.refuse("model.header_checksum");
    if (int64_t(blocks.size()) != ceil_div(parameters, kBlockElements)) m.refuse("model.checksums");
    return {header[0], blocks};
}

// In ascending order, and as few as possible: a rank alone has one.
std::vector<Range> owned_indices(const Sharding& sharding) {
    std::map<int64_t, int64_t> sizes;
    for (const Range& piece : sharding.owned().pieces(sharding.layout()))
        sizes[sharding.layout().index_of(piece.begin)] = piece.size();
    std::vector<Range> indices;
    for (const auto& [first, size] : sizes) append_range(indices, {first, first + size});
    return indices;
}

}  // namespace

StateFile read_state(File file, const LayoutOf& layout_of) {
    int64_t arrays_end = 0;
    const Manifest m = read_manifest(file, arrays_end);
    StateFile state;
    state.ranks = m.number("ranks", 1, kMostRanks);
    state.rank = m.number("rank", 0, state.ranks - 1);
    for (const auto& [key, field] : kShapeKeys) state.shape.*field = m.number(key, 1, INT32_MAX);
    if (m.has(kDescriptorKey)) state.shape.read_descriptor(m.text(kDescriptorKey));
    if (state.shape.problem()) m.refuse("shape");
    state.record = read_record(m);

    const int64_t total = layout_of(state.shape).parameter_count();
    if (state.rank == 0) state.model = read_model_checksums(m, total);

    // Ranges follow each other without gaps, so that the checksums cover every byte.
    const auto reader = std::make_shared<File>(std::move(file));
    int64_t offset = kHeaderBytes;
    for (int64_t i = 0, ranges = m.number("ranges", 0, kMostRanges); i < ranges; i++) {
        const auto key = [&](const char* field) { return fmt::format("range.{}.{}", i, field); };
        const DType dtype = m.text(key("dtype")) == name_of(DType::BF16) ? DType::BF16 : DType::FP32;
        if (m.text(key("dtype")) != name_of(dtype)) m.refuse(key("dtype"));
        const int64_t first = m.number(key("first_index"), 0, total - 1),
                      count = m.number(key("count"), 1, total - first);
        const FileSection section{reader, offset, dtype, {first, first + count}, m.words(key("checksums"))};
        if (int64_t(section.checksums.size()) != ceil_div(count, kBlockElements)) m.refuse(key("checksums"));
        offset += section.bytes();
        state.arrays[m.text(key("array"))].push_back(section);
    }
    if (offset != arrays_end) m.refuse("ranges");
    return state;
}

void save_state(const std::string& path, const RunRecord& record, const std::optional<ModelChecksums>& model,
                const Sharding& sharding, const std::vector<NamedArray>& arrays, Progress& progress) {
    const ParameterLayout& layout = sharding.layout();
    Manifest m;
    m.add("rank", sharding.world().rank);
    m.add("ranks", sharding.world().size);
    for (const auto& [key, field] : kShapeKeys) m.add(key, layout.shape().*field);
    if (!layout.shape().is_llmcs()) m.add(kDescriptorKey, layout.shape().descriptor());
    write_record(m, record);
    if (sharding.world().rank == 0) write_reference(m, record.reference);
    if (model) {
        m.add_words("model.header_checksum", {model->header});
        m.add_words("model.checksums", model->blocks);
    }
    const std::vector<Range> ranges = owned_indices(sharding);
    m.add("ranges", int64_t(arrays.size() * ranges.size()));

    AtomicFile output(path);
    int64_t offset = kHeaderBytes, written = 0;
    for (const NamedArray& array : arrays) {
        const DType dtype = array.values.dtype;
        Download source(array.device, layout, array.values, *array.held, dtype);
        for (const Range& indices : ranges) {
            const std::string key = fmt::format("range.{}.", written++);
            m.add(key + "array", array.name);
            m.add(key + "dtype", name_of(dtype));
            m.add(key + "first_index", indices.begin);
            m.add(key + "count", indices.size());
            m.add_words(key + "checksums", store(output.file(), offset, source, indices, progress));
            offset += indices.size() * size_of(dtype);
        }
    }

    const std::string bytes = m.bytes();
    Preamble preamble{int32_t(Magic::State), sharding.world().size == 1 ? kOneRankVersion : kStateVersion, offset,
                      int64_t(bytes.size()), 0};
    preamble.checksum = checksum_with_manifest({}, preamble, bytes);
    output.file().write_at(offset, bytes.data(), preamble.manifest_bytes);
    output.file().write_at(0, with_preamble({}, preamble).data(), kHeaderBytes);
    output.commit();
}

}  // namespace llmc
