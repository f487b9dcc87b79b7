// llm.c's model file: a header, then every parameter in FP32 or in BF16.
#pragma once
#include <string>

#include "llmc/base/bin_header.h"
#include "llmc/params/stored.h"
#include "llmc/params/traits.h"

namespace llmc {

// A model that is ready to be loaded, from a file of ours or from a Hugging Face folder.
struct StoredModel {
    std::string path;  // of that file, or of the folder's config.json
    ParameterLayout layout;
    ModelTraits traits;
    StoredArray weights;
};

struct ModelFile {
    // Checks the header and the size, and reads no weights yet.
    ModelFile(const std::string& path, const LayoutOf& layout_of);

    const std::string& path() const { return weights.file->path(); }
    operator StoredModel() const { return {path(), layout, traits, {weights}}; }

    FileSection weights;
    BinHeader header;
    ParameterLayout layout;
    ModelTraits traits;
};

// The file has no room for its own checksums, so a checkpoint's state file keeps them.
struct ModelChecksums {
    uint64_t header = 0;
    std::vector<uint64_t> blocks;
};

uint64_t checksum_of(const BinHeader& header);

// The file appears whole and durable, or not at all.
ModelChecksums save_model(const std::string& path, Download& weights, Progress& progress, const ModelTraits& traits);

}  // namespace llmc
