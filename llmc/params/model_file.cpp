#include "llmc/params/model_file.h"

namespace llmc {
namespace {

constexpr int32_t kFp32Version = 3, kBf16Version = 5;
// Added to the version of a model that is not plain GPT-2, so that a program which would compute it wrongly refuses it.
constexpr int32_t kOtherMaths = 10;
constexpr const char* kRemedy = "give -e a model file, or a descriptor such as d12";

// The header's words from 2 on.
constexpr int64_t ModelShape::*kShapeWords[] = {&ModelShape::context,  &ModelShape::vocabulary,
                                                &ModelShape::layers,   &ModelShape::heads,
                                                &ModelShape::channels, &ModelShape::padded_vocabulary};
constexpr size_t kUntrainedWord = 8, kPromptsWord = 9, kActivationWord = 10;

// A model that is not llm.c's GPT-2 says what it is in a text after its weights: its descriptor; for adapters, three
// lines on their base; and then its table.
constexpr size_t kTextBytesWord = 11, kTextChecksumWord = 12;
std::string text_of(const ParameterLayout& layout, const BaseModel& base) {
    if (layout.shape().is_llmcs()) return "";
    const std::string lines = fmt::format("base {}\nbase {}\nbase {}\n", base.checksum, base.path, base.name);
    return layout.shape().descriptor() + "\n" + (base.checksum.empty() ? "" : lines) + layout.table_text();
}
BaseModel base_in(const std::string& text) {
    BaseModel base;
    size_t end = text.find('\n');
    for (std::string* field : {&base.checksum, &base.path, &base.name}) {
        if (end == std::string::npos || text.compare(end, 6, "\nbase ") != 0) break;
        const size_t begin = end + 6;
        end = text.find('\n', begin);
        *field = text.substr(begin, end - begin);
    }
    return base;
}
int32_t checksum_of_text(const std::string& text) {
    return text.empty() ? 0 : int32_t(Checksum().add(text.data(), int64_t(text.size())).value());
}

bool has_other_maths(const BinHeader& header) { return header[1] > kOtherMaths; }
int32_t plain_version(const BinHeader& header) { return header[1] - (has_other_maths(header) ? kOtherMaths : 0); }

std::shared_ptr<File> open_model(const std::string& path) {
    if (!exists(path)) fail("the model file '{}' does not exist; {}", path, kRemedy);
    return std::make_shared<File>(File::open_to_read(path));
}

ModelShape shape_in(const BinHeader& header, const std::string& text, const std::string& path) {
    if (plain_version(header) != kFp32Version && plain_version(header) != kBf16Version) {
        fail(
            "'{}' has model format version {}, and only {} or {} (FP32) and {} or {} (BF16) can be read; export it "
            "again",
            path, header[1], kFp32Version, kFp32Version + kOtherMaths, kBf16Version, kBf16Version + kOtherMaths);
    }
    ModelShape shape;
    for (size_t i = 0; i < std::size(kShapeWords); i++) shape.*kShapeWords[i] = header[2 + i];
    if (!text.empty()) shape.read_descriptor(text.substr(0, text.find('\n')));
    if (const auto problem = shape.problem())
        fail("'{}' has an unusable header: {}; copy or download it again", path, *problem);
    return shape;
}

std::string text_in(const File& file, const BinHeader& header) {
    constexpr int64_t kLongest = 16 * kMiB;
    const int64_t bytes = has_other_maths(header) ? header[kTextBytesWord] : 0;
    std::string text(std::clamp<int64_t>(bytes, 0, std::min(kLongest, file.size())), '\0');
    file.read_at(file.size() - int64_t(text.size()), text.data(), int64_t(text.size()));
    if (bytes == 0 || checksum_of_text(text) == header[kTextChecksumWord]) return text;
    fail("'{}' is truncated or damaged: it does not end with the model's description; copy or download it again",
         file.path());
}

ParameterLayout layout_in(const File& file, const BinHeader& header, const LayoutOf& layout_of) try {
    const std::string text = text_in(file, header);
    ParameterLayout layout = layout_of(shape_in(header, text, file.path()));
    if (text == text_of(layout, base_in(text))) return layout;
    throw OtherModel("its tensors are not those of this program's table; use the trainer that wrote it");
} catch (const OtherModel& error) {
    throw OtherModel(fmt::format("'{}' cannot be used: {}", file.path(), error.what()));
}

ModelTraits traits_in(const BinHeader& header, const ModelShape& shape, const std::string& path) {
    const auto word = [&](size_t index, int64_t least, int64_t most) {
        if (header[index] >= least && header[index] <= most) return header[index];
        fail("'{}' has an unusable header: word {} is {}; copy or download it again, or use the release that wrote it",
             path, index, header[index]);
    };
    const int activation = int(has_other_maths(header));
    return {word(kUntrainedWord, 0, shape.context), word(kPromptsWord, 0, 1) == 1,
            word(kActivationWord, shape.is_llmcs() ? activation : 0, activation) == 1};
}

}  // namespace

ModelFile::ModelFile(const std::string& path, const LayoutOf& layout_of)
    : weights{open_model(path), kHeaderBytes, {}, {}, {}},
      header(read_header(*weights.file, Magic::Model, kRemedy)),
      layout(layout_in(*weights.file, header, layout_of)),
      traits(traits_in(header, layout.shape(), path)) {
    const std::string text = text_in(*weights.file, header);
    traits.base = base_in(text);
    weights.dtype = plain_version(header) == kFp32Version ? DType::FP32 : DType::BF16;
    weights.indices = {0, layout.parameter_count()};
    check_file_size(*weights.file, kHeaderBytes + weights.bytes() + int64_t(text.size()));
}

uint64_t checksum_of(const BinHeader& header) { return Checksum().add(header.data(), kHeaderBytes).value(); }

ModelChecksums save_model(const std::string& path, Download& weights, Progress& progress, const ModelTraits& traits) {
    BinHeader header{int32_t(Magic::Model), weights.dtype() == DType::FP32 ? kFp32Version : kBf16Version};
    for (size_t i = 0; i < std::size(kShapeWords); i++)
        header[2 + i] = int32_t(weights.layout().shape().*kShapeWords[i]);
    header[kUntrainedWord] = int32_t(traits.untrained_positions);
    header[kPromptsWord] = int32_t(traits.marks_prompts);
    header[kActivationWord] = int32_t(traits.exact_gelu);
    const std::string text = text_of(weights.layout(), traits.base);
    header[kTextBytesWord] = int32_t(text.size());
    header[kTextChecksumWord] = checksum_of_text(text);
    if (!traits.is_plain_gpt2() || !text.empty()) header[1] += kOtherMaths;
    AtomicFile output(path);
    output.file().write_at(0, header.data(), kHeaderBytes);
    ModelChecksums checksums{checksum_of(header), store(output.file(), kHeaderBytes, weights,
                                                        {0, weights.layout().parameter_count()}, progress)};
    output.file().write_at(kHeaderBytes + weights.layout().parameter_count() * size_of(weights.dtype()), text.data(),
                           int64_t(text.size()));
    output.commit();
    return checksums;
}

}  // namespace llmc
