#include "llmc/train/story.h"

namespace llmc {

ParameterLayout Story::layout(const ModelShape& shape) const {
    if (!sizes.first_of(shape.family)) {
        throw OtherModel(
            fmt::format("it is a {} model, which {} cannot compute; use that family's trainer", shape.family, program));
    }
    if (adapter_rank(shape) > kMaxRank) throw OtherModel("its adapters' rank is too large; the file is damaged");
    if (adapter_rank(shape) > 0) return adapter_layout(shape, layout(without_adapters(shape)));
    if (shape.variant == variant) return network(shape)->layout();
    const auto name = [&](const std::string& of) {
        return of.empty() ? "the unchanged " + shape.family : "the variant '" + of + "'";
    };
    throw OtherModel(fmt::format("it is {}, and this program is built for {}; use the trainer that wrote it",
                                 name(shape.variant), name(variant)));
}

void Story::require_honest_name() const {
    const std::string name = variant;
    if (name.size() > 64 || name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") != std::string::npos)
        fail("kVariant in {}.cu is '{}'; give it at most 64 lower-case letters, digits, - and _", program, name);
    if (!name.empty()) return;
    uint32_t found = 0;
    for (const auto& [size, full] : sizes.names) {
        if (sizes.first_of(full.family) != &full) continue;
        ModelShape shape = full;
        shape.layers = 1;
        found = 31 * found + llmc::fingerprint(*network(shape));
    }
    if (found != fingerprint) {
        fail(
            "the model has been changed (its fingerprint is {:#x}, not {:#x}), and its files would pass for the "
            "original's; "
            "name the change in kVariant, at the top of {}.cu",
            found, fingerprint, program);
    }
}

}  // namespace llmc
