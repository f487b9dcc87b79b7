// A file with a record on each line: plain text, or JSON Lines.
#pragma once
#include <functional>
#include <optional>
#include <set>

#include "llmc/tokenizer/chat_template.h"

namespace llmc {

// It has messages, or else a prompt or a text.
struct Record {
    std::string opening;  // of its line of results: the brace, its line's number and its id
    std::vector<ChatMessage> messages{};
    std::set<size_t> unscored{};  // answers among those that are only context
    std::optional<std::string> system{}, prompt{}, completion{}, text{};
    uint64_t seed = 0;

    // Its messages, or its prompt as the user's. Its own system message takes the place of `standard`.
    std::vector<ChatMessage> conversation(const std::optional<std::string>& standard = {}) const;
};

// Calls `use` for each line that is not blank. An Error that it throws gets the line's number.
void for_each_record(const char* flag, const std::string& path, const std::function<void(const Record&)>& use);

// Prints one line of results, clear of any progress bar.
void print_result_line(const std::string& opening, const std::string& fields);

}  // namespace llmc
