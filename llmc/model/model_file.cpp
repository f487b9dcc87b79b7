#include "llmc/model/model_file.h"

#include "llmc/base/bin_header.h"
#include "llmc/base/convert.h"
#include "llmc/base/error.h"
#include "llmc/model/transfer.h"

namespace llmc {
namespace {

constexpr int32_t kFp32Version = 3, kBf16Version = 5;
constexpr const char* kRemedy = "give -e a model file, or a descriptor such as d12";

// The header's words from 2 on.
constexpr int64_t GPT2Config::*kShapeWords[] = {&GPT2Config::maxT, &GPT2Config::V, &GPT2Config::L,
                                                &GPT2Config::H,    &GPT2Config::C, &GPT2Config::Vp};

File open_model(const std::string& path) {
    if (!exists(path)) fail("the model file '%s' does not exist; %s", path.c_str(), kRemedy);
    return File::open_to_read(path);
}

}  // namespace

ModelFile::ModelFile(const std::string& path) : file_(open_model(path)) {
    const BinHeader header = read_header(file_, Magic::Model, kRemedy);
    if (header[1] != kFp32Version && header[1] != kBf16Version) {
        fail("'%s' has model format version %d, and only %d (FP32) and %d (BF16) can be read; export it again",
             path.c_str(), header[1], kFp32Version, kBf16Version);
    }
    dtype_ = header[1] == kFp32Version ? DType::FP32 : DType::BF16;
    for (size_t i = 0; i < std::size(kShapeWords); i++) config_.*kShapeWords[i] = header[2 + i];
    if (const auto problem = config_.problem()) {
        fail("'%s' has an unusable header: %s; copy or download it again", path.c_str(), problem->c_str());
    }
    check_file_size(file_, kHeaderBytes + ParameterLayout(config_).parameter_count() * size_of(dtype_));
}

void ModelFile::read(const Array& values, int64_t first_index) const {
    file_.read_at(kHeaderBytes + first_index * size_of(dtype_), values.data, values.bytes());
    if (const int64_t bad = find_non_finite(values); bad >= 0) {
        fail("'%s' holds NaN or infinity at %s; use an earlier model file", path().c_str(),
             ParameterLayout(config_).name_of(first_index + bad).c_str());
    }
}

void save_model(const std::string& path, DType dtype, Device& device, const ParameterLayout& layout,
                const Array& weights) {
    BinHeader header{int32_t(Magic::Model), dtype == DType::FP32 ? kFp32Version : kBf16Version};
    for (size_t i = 0; i < std::size(kShapeWords); i++) header[2 + i] = int32_t(layout.config().*kShapeWords[i]);
    AtomicFile output(path);
    output.file().write_at(0, header.data(), kHeaderBytes);
    download(device, layout, weights, dtype, "saving", [&](const Array& values, int64_t first_index) {
        if (const int64_t bad = find_non_finite(values); bad >= 0) {
            fail("'%s' was not written, because %s is NaN or infinite; go on from an earlier model", path.c_str(),
                 layout.name_of(first_index + bad).c_str());
        }
        output.file().write_at(kHeaderBytes + first_index * size_of(dtype), values.data, values.bytes());
    });
    output.commit();
}

}  // namespace llmc
