#include "llmc/jinja/value.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "llmc/base/error.h"

namespace llmc::jinja {
namespace {

constexpr size_t kBudget = size_t{512} << 20;
constexpr int kDeepestValue = 32;
thread_local size_t budget = kBudget;

bool continues(char byte) { return (byte & 0xc0) == 0x80; }

std::string_view first_character(std::string_view text) {
    size_t size = 1;
    while (size < text.size() && continues(text[size])) size++;
    return text.substr(0, size);
}

std::string_view last_character(std::string_view text) {
    size_t at = text.size() - 1;
    while (at > 0 && continues(text[at])) at--;
    return text.substr(at);
}

bool is_space(std::string_view character) {
    int32_t code = 0;
    utf8proc_iterate(reinterpret_cast<const uint8_t*>(character.data()), ssize_t(character.size()), &code);
    if (code < 0) return false;
    const utf8proc_property_t* property = utf8proc_get_property(code);
    return property->category == UTF8PROC_CATEGORY_ZS || property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_B || property->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

int depth_around(const Value& inner) {
    if (inner.kind == Value::Kind::Namespace) fail("a namespace inside another value is not supported");
    if (inner.depth >= kDeepestValue) fail("a value is nested over {} deep", kDeepestValue);
    return inner.depth + 1;
}

}  // namespace

void renew_budget() { budget = kBudget; }

void spend(size_t bytes) {
    if (bytes > budget) fail("it takes too much time or memory");
    budget -= bytes;
}

Value Value::undefined(std::string name) {
    Value value = of_text(std::move(name));
    value.kind = Kind::Undefined;
    return value;
}

Value Value::of_text(std::string text) {
    spend(kStepCost + text.size());
    Value value(Kind::String);
    value.string = std::make_shared<const std::string>(std::move(text));
    return value;
}

Value Value::of_list(List items, Kind kind) {
    spend(kStepCost + items.size() * sizeof(Value));
    Value value(kind);
    for (const Value& item : items) value.depth = std::max(value.depth, depth_around(item));
    value.items = std::make_shared<const List>(std::move(items));
    return value;
}

Value Value::of_dict(Dict members, Kind kind) {
    Value value(kind);
    for (const auto& [key, member] : members) {
        spend(key.size() + sizeof(Value));
        value.depth = std::max(value.depth, depth_around(member));
    }
    value.members = std::make_shared<Dict>(std::move(members));
    return value;
}

bool Value::is_true() const {
    if (is_text()) return !string->empty();
    if (is_list()) return !items->empty();
    return kind == Kind::Dict ? !members->empty() : kind == Kind::Namespace || number != 0;
}

std::string Value::describe() const {
    constexpr const char* kNames[] = {"an undefined value", "none",   "a boolean", "a number",
                                      "a string",           "a list", "a tuple",   "a mapping",
                                      "a namespace"};
    return !is_defined() && string ? fmt::format("the undefined '{:.60}'", *string) : kNames[int(kind)];
}

int64_t Value::integer() const {
    if (!is_number()) fail("{} is used as a number", describe());
    return number;
}

const std::string& Value::text() const {
    if (!is_text()) fail("{} is used as a string", describe());
    spend(string->size());
    return *string;
}

std::string Value::printed() const {
    switch (kind) {
        case Kind::Undefined: return "";
        case Kind::None: return "None";
        case Kind::Bool: return number != 0 ? "True" : "False";
        case Kind::Int: return std::to_string(number);
        case Kind::String: return text();
        default: fail("printing {} is not supported", describe());
    }
}

List Value::elements() const {
    List result;
    if (is_list()) {
        spend(items->size() * sizeof(Value));
        result = *items;
    } else if (kind == Kind::Dict) {
        for (const auto& member : *members) result.push_back(of_text(member.first));
    } else if (is_text()) {
        for (std::string_view rest = *string; !rest.empty(); rest.remove_prefix(result.back().string->size())) {
            spend(sizeof(Value));
            result.push_back(of_text(std::string(first_character(rest))));
        }
    } else if (is_defined()) {
        fail("{} is used as a list", describe());
    }
    return result;
}

Value Value::at(const Value& key) const {
    if (!is_defined()) fail("{} has no '{:.60}'", describe(), key.printed());
    if (members && key.is_text()) {
        if (const Value* member = find(*members, key.text())) return *member;
    } else if (is_text() && key.is_number()) {
        return of_list(elements()).at(key);
    } else if (is_list() && key.is_number()) {
        const auto size = int64_t(items->size());
        if (key.number >= -size && key.number < size) return (*items)[(key.number + size) % size];
    }
    return undefined(key.printed());
}

bool Value::equals(const Value& other) const {
    spend(kStepCost);
    if (is_number() && other.is_number()) return number == other.number;
    if (kind != other.kind) return false;
    if (is_text()) return string->size() == other.string->size() && text() == other.text();
    if (is_list()) {
        return std::equal(items->begin(), items->end(), other.items->begin(), other.items->end(),
                          [](const Value& a, const Value& b) { return a.equals(b); });
    }
    if (kind != Kind::Dict) return members == other.members;
    return members->size() == other.members->size() &&
           std::all_of(members->begin(), members->end(), [&](const auto& member) {
               const Value* theirs = find(*other.members, member.first);
               return theirs && theirs->equals(member.second);
           });
}

bool Value::contains(const Value& part) const {
    if (is_text()) return find_text(text(), part.text()) != std::string::npos;
    if (kind == Kind::Dict && (part.kind == Kind::List || part.kind == kind))
        fail("{} is used as a key", part.describe());
    const List all = elements();
    return std::any_of(all.begin(), all.end(), [&](const Value& item) { return item.equals(part); });
}

const Value* find(const Dict& dict, std::string_view key) {
    spend(dict.size() * (1 + key.size() / 8));
    for (const auto& [name, value] : dict) {
        if (name == key) return &value;
    }
    return nullptr;
}

void assign(Dict& dict, const std::string& key, Value value) {
    if (const Value* known = find(dict, key)) return void(*const_cast<Value*>(known) = std::move(value));
    dict.emplace_back(key, std::move(value));
}

std::string_view strip(std::string_view text, bool left, bool right, const std::string* characters) {
    const auto goes = [&](std::string_view character) {
        spend(characters ? characters->size() : 1);
        return characters ? characters->find(character) != std::string::npos : is_space(character);
    };
    while (left && !text.empty() && goes(first_character(text))) text.remove_prefix(first_character(text).size());
    while (right && !text.empty() && goes(last_character(text))) text.remove_suffix(last_character(text).size());
    return text;
}

size_t find_text(std::string_view text, std::string_view part, size_t from) {
    const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
    return found ? static_cast<const char*>(found) - text.data() : std::string::npos;
}

}  // namespace llmc::jinja
