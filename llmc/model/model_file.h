// llm.c's model file: a header, then every parameter in FP32 or in BF16.
#pragma once
#include <string>

#include "llmc/base/file.h"
#include "llmc/device.h"
#include "llmc/model/layout.h"

namespace llmc {

class ModelFile {
public:
    // Checks the header and the size, and reads no weights yet.
    explicit ModelFile(const std::string& path);

    const std::string& path() const { return file_.path(); }
    const GPT2Config& config() const { return config_; }
    DType dtype() const { return dtype_; }

    // Fills `values`, which has the file's dtype, from that global index on. Any thread may call it.
    void read(const Array& values, int64_t first_index) const;

private:
    File file_;
    GPT2Config config_;
    DType dtype_ = DType::FP32;
};

// The file appears whole or not at all. Weights that are not finite are refused.
void save_model(const std::string& path, DType dtype, Device& device, const ParameterLayout& layout,
                const Array& weights);

}  // namespace llmc
