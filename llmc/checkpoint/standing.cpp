#include "llmc/checkpoint/standing.h"

#include <nlohmann/json.hpp>

#include "llmc/base/file.h"

namespace llmc {

std::string Standing::text() const {
    nlohmann::json line{
        {"best", nullptr}, {"validation", validation}, {"since", since}, {"only_for_its_loss", only_for_its_loss}};
    if (best) line["best"] = {{"step", best->step}, {"val_loss", best->loss}};
    return line.dump() + "\n";
}

std::optional<Standing> read_standing(const std::string& path) try {
    constexpr int64_t kMostBytes = 4096;
    if (!exists(path)) return std::nullopt;
    const auto line = nlohmann::json::parse(File::open_to_read(path).read_prefix(kMostBytes));
    Standing standing{std::nullopt, line.at("validation"), line.at("since"), line.at("only_for_its_loss")};
    if (const auto& best = line.at("best"); !best.is_null()) standing.best = {best.at("step"), best.at("val_loss")};
    return standing;
} catch (const nlohmann::json::exception&) {
    return std::nullopt;
}

}  // namespace llmc
