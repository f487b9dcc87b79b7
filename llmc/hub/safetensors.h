// The weights in a Hugging Face model folder: model.safetensors, or the shards that its index names.
#pragma once
#include "llmc/params/stored.h"

namespace llmc {

// Where each of the layout's tensors lies in those files. It checks every name, shape and size, and reads no weights.
StoredArray open_safetensors(const std::string& folder, const ParameterLayout& layout);

}  // namespace llmc
