// The values of a Jinja template, which behave as Python's do.
#pragma once
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace llmc::jinja {

struct Value;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<std::string, Value>>;  // in the order of insertion

// Cheap to copy. Only a namespace ever changes, and nothing can hold one, so there are no cycles.
struct Value {
    enum class Kind : uint8_t { Undefined, None, Bool, Int, String, List, Tuple, Dict, Namespace };

    Value() = default;
    static Value undefined(std::string name);
    static Value none() { return Value(Kind::None); }
    static Value of_bool(bool truth) { return Value(Kind::Bool, truth); }
    static Value of_int(int64_t number) { return Value(Kind::Int, number); }
    static Value of_text(std::string text);
    static Value of_list(List items, Kind kind = Kind::List);
    static Value of_dict(Dict members, Kind kind = Kind::Dict);

    bool is_defined() const { return kind != Kind::Undefined; }
    bool is_number() const { return kind == Kind::Bool || kind == Kind::Int; }
    bool is_text() const { return kind == Kind::String; }
    bool is_list() const { return kind == Kind::List || kind == Kind::Tuple; }
    bool is_true() const;
    std::string describe() const;  // for messages

    // These fail on a value of another kind.
    int64_t integer() const;
    const std::string& text() const;

    std::string printed() const;  // Python's str()
    List elements() const;        // what a loop goes over
    Value at(const Value& key) const;
    bool equals(const Value& other) const;
    bool contains(const Value& part) const;

    Kind kind = Kind::Undefined;
    int depth = 0;
    int64_t number = 0;
    std::shared_ptr<const std::string> string;  // for an undefined value, its name
    std::shared_ptr<const List> items;
    std::shared_ptr<Dict> members;

private:
    explicit Value(Kind kind, int64_t number = 0) : kind(kind), number(number) {}
};

const Value* find(const Dict& dict, std::string_view key);
void assign(Dict& dict, const std::string& key, Value value);

// Python's strip(), on the sides asked for. Without `characters`, it takes Unicode's white space.
std::string_view strip(std::string_view text, bool left = true, bool right = true,
                       const std::string* characters = nullptr);
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);  // in linear time

// A template comes with a downloaded model, so its time and memory are bounded: every step, and every byte that it
// reads or makes, is paid for from one budget, and `spend` fails when that is gone.
constexpr size_t kStepCost = 64;
void renew_budget();
void spend(size_t bytes);

}  // namespace llmc::jinja
