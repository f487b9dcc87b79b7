#include "llmc/infer/records.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "llmc/base/bin_header.h"
#include "llmc/base/host.h"
#include "llmc/base/text.h"
#include "llmc/data/input_files.h"

namespace llmc {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMostRecordsBytes = 256 * kMiB;

// Removes the field. Tables write null for one that a record lacks.
Json take(Json& object, const char* name) {
    Json value = std::move(object[name]);
    object.erase(name);
    return value;
}

std::optional<std::string> as_text(const Json& value, const char* name) {
    if (value.is_null()) return std::nullopt;
    if (!value.is_string()) fail("'{}' is a JSON {}, and must be a string", name, value.type_name());
    return value.get<std::string>();
}

void refuse_tools(const Json& object) {
    for (const char* name : {"tools", "functions", "tool_calls", "function_call"}) {
        if (object.contains(name) && !object[name].empty())
            fail("'{}' is filled, and the chat template is given no tools; remove it", name);
    }
}

void add_messages(Record& record, Json turns, bool scored) {
    if (turns.is_null()) return;
    if (!turns.is_array()) fail("it has a JSON {} where a list of messages belongs", turns.type_name());
    for (Json& turn : turns) {
        if (turn.is_object()) refuse_tools(turn);
        if (!turn.is_object() || !turn["role"].is_string() || !turn["content"].is_string())
            fail("message {} needs a 'role' and a 'content', both strings", record.messages.size() + 1);
        const std::string role = turn["role"];
        if (role != "system" && role != "user" && role != "assistant")
            fail("message {} has an unknown role; make it system, user or assistant", record.messages.size() + 1);
        // NOLINTNEXTLINE(misc-redundant-expression): in JSON, 0 is not false
        const auto is_off = [&](const char* key) { return turn[key] == 0 || turn[key] == false; };
        if (!scored || is_off("weight") || is_off("train") || is_off("training") || is_off("loss"))
            record.unscored.insert(record.messages.size());
        record.messages.push_back({role, turn["content"]});
    }
}

// Returns the fields that are left.
Json read_fields(Record& record, std::string_view line) {
    const auto shallow = [](int depth, Json::parse_event_t /*event*/, const Json& /*value*/) {
        if (depth > 32) fail("it nests its JSON more than 32 deep");
        return true;
    };
    Json fields = Json::parse(line, shallow, /*allow_exceptions=*/false);
    if (!fields.is_object()) fail("it is not a whole JSON object; write one record on each line");
    refuse_tools(fields);
    if (const Json id = take(fields, "id"); !id.is_null()) record.opening += R"(,"id":)" + id.dump();
    if (const Json seed = take(fields, "seed"); !seed.is_null()) {
        if (!seed.is_number_unsigned()) fail("'seed' must be a whole number, 0 or more");
        record.seed = seed;
    }
    record.system = as_text(take(fields, "system"), "system");
    if (!fields["messages"].empty()) {
        add_messages(record, take(fields, "messages"), true);
    } else if (fields["prompt"].is_array() && !fields["prompt"].empty()) {
        add_messages(record, take(fields, "prompt"), false);
        add_messages(record, take(fields, "completion"), true);
    } else if ((record.prompt = as_text(take(fields, "prompt"), "prompt"))) {
        record.completion = as_text(take(fields, "completion"), "completion");
    } else if (!(record.text = as_text(take(fields, "text"), "text"))) {
        fail("it has no 'messages', 'prompt' or 'text'; give each record one of those fields");
    }
    return fields;
}

}  // namespace

std::vector<ChatMessage> Record::conversation(const std::optional<std::string>& standard) const {
    std::vector<ChatMessage> turns = messages;
    if (turns.empty()) turns.push_back({"user", prompt.value_or(text.value_or(""))});
    const std::optional<std::string>& first = system ? system : standard;
    if (first && turns[0].role != "system") turns.insert(turns.begin(), {"system", *first});
    return turns;
}

void for_each_record(const char* flag, const std::string& path, const std::function<void(const Record&)>& use) {
    const File file = File::open_to_read(path);
    if (recognise(file))
        fail("{} '{}' is {}; give it a file of text or of JSON Lines", flag, path, describe_kind(file));
    if (file.size() > kMostRecordsBytes) {
        fail("{} '{}' is {}, and the limit is {}; split it", flag, path, format_bytes(file.size()),
             format_bytes(kMostRecordsBytes));
    }
    const std::string text = read_text(file);
    const bool is_json = is_table(path);
    std::set<std::string> unused;
    int64_t number = 0, records = 0;
    for (size_t at = 0, end = 0; at < text.size(); at = end + 1) {
        end = std::min(text.find('\n', at), text.size());
        const std::string_view line = std::string_view(text).substr(at, end - at);
        number++;
        if (line.find_first_not_of(" \t") == std::string::npos) continue;
        Record record{fmt::format(R"({{"line":{})", number)};
        try {
            if (!is_json) record.text = line;
            const Json rest = is_json ? read_fields(record, line) : Json::object();
            for (const auto& field : rest.items()) {
                if (!field.value().is_null() && unused.size() < 20) unused.insert(field.key().substr(0, 60));
            }
            use(record);
        } catch (const Error& error) {
            fail("{} '{}', line {}: {}", flag, path, number, error.what());
        }
        records++;
    }
    if (records == 0) fail("{} '{}' is empty; give it a record on each line", flag, path);
    std::string names;
    for (const std::string& name : unused) names += fmt::format(", '{}'", name);
    if (!names.empty()) notice("fields that are not used: {}", names.substr(2));
}

void print_result_line(const std::string& opening, const std::string& fields) {
    if (isatty(STDOUT_FILENO) && isatty(STDERR_FILENO)) fputs("\033[K", stderr);
    say("{},{}}}\n", opening, fields);
    if (ferror(stdout)) fail("cannot write to standard output; check the disk or the pipe");
}

}  // namespace llmc
