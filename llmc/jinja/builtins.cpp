#include "llmc/jinja/builtins.h"

#include <algorithm>
#include <ctime>

#include "llmc/base/error.h"

namespace llmc::jinja {
namespace {

bool is_given(const Value& argument) { return argument.is_defined() && argument.kind != Value::Kind::None; }

Value joined(const List& items, const std::string& separator) {
    std::string text;
    for (const Value& item : items) {
        spend(separator.size());
        text += (&item == items.data() ? "" : separator) + item.printed();
    }
    return Value::of_text(std::move(text));
}

List split(const std::string& text, const Value& separator, const Value& most) {
    if (!is_given(separator) || separator.text().empty()) fail("splitting without a separator is not supported");
    const std::string& cut = separator.text();
    List parts;
    size_t from = 0;
    for (size_t at = 0; !(is_given(most) && most.integer() == int64_t(parts.size())) &&
                        (at = find_text(text, cut, from)) != std::string::npos;
         from = at + cut.size()) {
        spend(sizeof(Value));
        parts.push_back(Value::of_text(text.substr(from, at - from)));
    }
    parts.push_back(Value::of_text(text.substr(from)));
    return parts;
}

Value recased(const std::string& name, std::string text) {
    for (size_t at = 0; at < text.size(); at++) {
        if ((text[at] & 0x80) != 0) fail("'{}' is not supported on text outside ASCII", name);
        text[at] = char(name == "upper" || (name == "capitalize" && at == 0) ? toupper(text[at]) : tolower(text[at]));
    }
    return Value::of_text(std::move(text));
}

std::string json_string(const std::string& text) {
    constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
    std::string quoted = "\"";
    for (const char c : text) {
        if (const size_t at = kEscaped.find(c); at != std::string::npos) {
            quoted += {'\\', kLetters[at]};
        } else {
            quoted += uint8_t(c) < ' ' ? fmt::format("\\u{:04x}", int(c)) : std::string(1, c);
        }
    }
    return quoted + '"';
}

// As Python's json.dumps() writes it. `margin` is empty if all goes on one line.
std::string to_json(const Value& value, const std::string& margin, const std::string& indent) {
    spend(kStepCost + margin.size());
    if (value.is_text()) return json_string(value.text());
    if (value.kind == Value::Kind::None) return "null";
    if (value.is_number()) return recased("lower", value.printed()).text();
    if (!value.is_list() && value.kind != Value::Kind::Dict) fail("{} cannot be written as JSON", value.describe());
    const std::string inner = margin + indent;
    std::string text;
    for (const Value& item : value.elements()) {
        text += (text.empty() ? "" : (margin.empty() ? ", " : ",")) + inner;
        text += value.is_list() ? to_json(item, inner, indent)
                                : json_string(item.text()) + ": " + to_json(value.at(item), inner, indent);
    }
    if (!text.empty()) text += margin;
    spend(text.size());
    return value.is_list() ? "[" + text + "]" : "{" + text + "}";
}

// The filters select, reject, selectattr and rejectattr.
Value selected(const std::string& name, const Value& sequence, Arguments arguments) {
    const auto shift = [&] {
        List& rest = arguments.positional;
        Value first = rest.empty() ? Value() : rest.front();
        if (!rest.empty()) rest.erase(rest.begin());
        return first;
    };
    const bool by_attribute = name.size() > 6;
    const Value attribute = by_attribute ? shift() : Value(), test = shift();
    List kept;
    for (const Value& item : sequence.elements()) {
        const Value tested = by_attribute ? item.at(attribute) : item;
        const bool holds = test.is_defined() ? apply_test(test.text(), tested, arguments) : tested.is_true();
        if (holds == (name[0] == 's')) kept.push_back(item);
    }
    return Value::of_list(std::move(kept));
}

int64_t arithmetic(const std::string& symbol, int64_t a, int64_t b) {
    int64_t result = 0;
    bool fails = false;
    if (symbol == "+") {
        fails = __builtin_add_overflow(a, b, &result);
    } else if (symbol == "-") {
        fails = __builtin_sub_overflow(a, b, &result);
    } else if (symbol == "*") {
        fails = __builtin_mul_overflow(a, b, &result);
    } else if (symbol != "//" && symbol != "%") {
        fail("the operator '{}' is not supported", symbol);
    } else if (fails = b == 0 || a == INT64_MIN; !fails) {
        const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);  // Python rounds down
        result = symbol == "//" ? a / b - int(rounded_up) : a % b + (rounded_up ? b : 0);
    }
    if (fails) fail("{} {} {} is no 64-bit number", a, symbol, b);
    return result;
}

}  // namespace

List in_order(const std::string& callee, const Arguments& arguments, const std::vector<std::string_view>& parameters) {
    if (arguments.positional.size() > parameters.size())
        fail("'{}' with {} argument(s) is not supported", callee, arguments.positional.size());
    List bound = arguments.positional;
    bound.resize(parameters.size());
    for (const auto& [keyword, value] : arguments.keywords) {
        spend(parameters.size());
        const auto found = std::find(parameters.begin(), parameters.end(), keyword);
        if (found == parameters.end()) fail("'{}' with the argument '{}' is not supported", callee, keyword);
        bound[found - parameters.begin()] = value;
    }
    return bound;
}

Value apply_operator(const std::string& symbol, const Value& left, const Value& right) {
    if (symbol == "==" || symbol == "!=") return Value::of_bool(left.equals(right) == (symbol == "=="));
    if (symbol == "in") return Value::of_bool(right.contains(left));
    if (symbol == "~") return Value::of_text(left.printed() + right.printed());
    if (symbol[0] == '<' || symbol[0] == '>') {
        const bool less = left.is_text() ? left.text() < right.text() : left.integer() < right.integer();
        return Value::of_bool(left.equals(right) ? symbol.size() == 2 : less == (symbol[0] == '<'));
    }
    if (symbol == "+" && left.is_text()) return Value::of_text(left.text() + right.text());
    if (symbol == "+" && left.is_list() && left.kind == right.kind) {
        List both = left.elements();
        both.insert(both.end(), right.items->begin(), right.items->end());
        return Value::of_list(std::move(both), left.kind);
    }
    if (symbol == "*" && left.is_text()) {
        std::string repeated;
        for (int64_t count = right.integer(); count > 0; count--) spend(kStepCost), repeated += left.text();
        return Value::of_text(std::move(repeated));
    }
    return Value::of_int(arithmetic(symbol, left.integer(), right.integer()));
}

Value slice(const Value& sequence, const Value& start, const Value& stop, const Value& step) {
    if (!sequence.is_text() && !sequence.is_list()) fail("{} cannot be sliced", sequence.describe());
    const List all = sequence.elements();
    const auto size = int64_t(all.size());
    const int64_t stride = step.kind != Value::Kind::None ? std::clamp(step.integer(), -size - 1, size + 1) : 1;
    if (stride == 0) fail("a slice has a step of 0");
    const int64_t lowest = stride > 0 ? 0 : -1, highest = lowest + size;
    const auto place = [&](const Value& bound, bool low_if_absent) {
        if (bound.kind == Value::Kind::None) return low_if_absent ? lowest : highest;
        return std::clamp(bound.number + (bound.integer() < 0 ? size : 0), lowest, highest);
    };
    List part;
    for (int64_t at = place(start, stride > 0), end = place(stop, stride < 0); stride > 0 ? at < end : at > end;
         at += stride)
        part.push_back(all[at]);
    return sequence.is_text() ? joined(part, "") : Value::of_list(std::move(part), sequence.kind);
}

Value apply_filter(const std::string& name, const Value& value, const Arguments& arguments) {
    if (name == "trim" || name == "replace" || name == "upper" || name == "lower" || name == "capitalize")
        return call_method(name == "trim" ? "strip" : name, Value::of_text(value.printed()), arguments);
    if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr")
        return selected(name, value, arguments);
    if (name == "join") return joined(value.elements(), in_order(name, arguments, {"d"})[0].printed());
    if (name == "default" || name == "d") {
        const List given = in_order(name, arguments, {"default_value", "boolean"});
        if (given[1].is_true() ? value.is_true() : value.is_defined()) return value;
        return given[0].is_defined() ? given[0] : Value::of_text("");
    }
    if (name == "tojson") {
        const List given = in_order(name, arguments, {"ensure_ascii", "indent"});
        if (given[0].is_true()) fail("'tojson' with ensure_ascii is not supported");
        if (!is_given(given[1])) return Value::of_text(to_json(value, "", ""));
        return Value::of_text(to_json(value, "\n", apply_operator("*", Value::of_text(" "), given[1]).text()));
    }
    if (name == "map") {
        const Value* attribute = find(arguments.keywords, "attribute");
        if (arguments.keywords.size() + arguments.positional.size() != 1 ||
            (!attribute && arguments.positional.empty()))
            fail("'map' is only supported with one attribute or one filter");
        List items = value.elements();
        for (Value& item : items)
            item = attribute ? item.at(*attribute) : apply_filter(arguments.positional[0].text(), item, {});
        return Value::of_list(std::move(items));
    }
    if (arguments.positional.empty() && arguments.keywords.empty()) {
        if (name == "string") return Value::of_text(value.printed());
        if (name == "list") return Value::of_list(value.elements());
        if (name == "items") return value.is_defined() ? call_method(name, value, {}) : Value::of_list({});
        if (name == "reverse") return slice(value, Value::none(), Value::none(), Value::of_int(-1));
        if (name == "first" || name == "last")
            return Value::of_list(value.elements()).at(Value::of_int(name == "first" ? 0 : -1));
        if ((name == "length" || name == "count") && value.is_text()) {
            const std::string& text = value.text();
            return Value::of_int(std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xc0) != 0x80; }));
        }
        if (name == "length" || name == "count")
            return Value::of_int(int64_t(value.is_list() ? value.items->size() : value.elements().size()));
    }
    fail("the filter '{}' is not supported", name);
}

bool apply_test(const std::string& name, const Value& value, const Arguments& arguments) {
    if (name == "equalto" || name == "eq" || name == "==") return value.equals(in_order(name, arguments, {"b"})[0]);
    if (name == "ne" || name == "!=") return !value.equals(in_order(name, arguments, {"b"})[0]);
    if (name == "in") return in_order(name, arguments, {"seq"})[0].contains(value);
    in_order(name, arguments, {});
    if (name == "defined" || name == "undefined") return value.is_defined() == (name == "defined");
    if (name == "true" || name == "false")
        return value.kind == Value::Kind::Bool && value.is_true() == (name == "true");
    if (name == "odd" || name == "even") return (value.integer() % 2 != 0) == (name == "odd");
    if (name == "none") return value.kind == Value::Kind::None;
    if (name == "boolean") return value.kind == Value::Kind::Bool;
    if (name == "integer") return value.kind == Value::Kind::Int;
    if (name == "number") return value.is_number();
    if (name == "string") return value.is_text();
    if (name == "mapping") return value.kind == Value::Kind::Dict;
    if (name == "iterable" || name == "sequence")
        return value.is_text() || value.is_list() || value.kind == Value::Kind::Dict || !value.is_defined();
    fail("the test '{}' is not supported", name);
}

Value call_method(const std::string& name, const Value& object, const Arguments& arguments) {
    if (object.kind == Value::Kind::Dict && name == "get") {
        const List given = in_order(name, arguments, {"key", "default"});
        const Value member = object.at(given[0]);
        return member.is_defined() ? member : (given[1].is_defined() ? given[1] : Value::none());
    }
    if (object.kind == Value::Kind::Dict && (name == "keys" || name == "values" || name == "items")) {
        List items = object.elements();
        for (Value& key : items) {
            if (name != "keys")
                key = name == "values" ? object.at(key) : Value::of_list({key, object.at(key)}, Value::Kind::Tuple);
        }
        return Value::of_list(std::move(items));
    }
    if (!object.is_text()) fail("the method '{}' of {} is not supported", name, object.describe());
    const std::string& text = object.text();
    if (name == "strip" || name == "lstrip" || name == "rstrip") {
        const Value characters = in_order(name, arguments, {"chars"})[0];
        return Value::of_text(std::string(
            strip(text, name != "rstrip", name != "lstrip", is_given(characters) ? &characters.text() : nullptr)));
    }
    if (name == "startswith" || name == "endswith") {
        const Value given = in_order(name, arguments, {"affix"})[0];
        for (const Value& affix : given.kind == Value::Kind::Tuple ? given.elements() : List{given}) {
            const size_t size = affix.text().size();
            if (size <= text.size() && text.compare(name[0] == 's' ? 0 : text.size() - size, size, affix.text()) == 0)
                return Value::of_bool(true);
        }
        return Value::of_bool(false);
    }
    if (name == "split") {
        const List given = in_order(name, arguments, {"sep", "maxsplit"});
        return Value::of_list(split(text, given[0], given[1]));
    }
    if (name == "replace") {
        const List given = in_order(name, arguments, {"old", "new", "count"});
        return joined(split(text, given[0], given[2]), given[1].text());
    }
    if (name == "join") return joined(in_order(name, arguments, {"items"})[0].elements(), text);
    if (name == "upper" || name == "lower" || name == "capitalize") return recased(name, text);
    fail("the method '{}' of a string is not supported", name);
}

bool is_function(const std::string& name) {
    return name == "namespace" || name == "dict" || name == "range" || name == "raise_exception" ||
           name == "strftime_now";
}

Value call_function(const std::string& name, const Arguments& arguments) {
    if ((name == "namespace" || name == "dict") && arguments.positional.empty())
        return Value::of_dict(arguments.keywords, name == "dict" ? Value::Kind::Dict : Value::Kind::Namespace);
    if (name == "raise_exception") fail("it says: {:.300}", in_order(name, arguments, {"message"})[0].printed());
    if (name == "strftime_now") {
        const time_t now = time(nullptr);
        tm local{};
        char text[256];
        const Value format = in_order(name, arguments, {"format"})[0];
        return Value::of_text({text, strftime(text, sizeof text, format.text().c_str(), localtime_r(&now, &local))});
    }
    if (name != "range") fail("the function '{}' is not supported", name);
    const List given = in_order(name, arguments, {"start", "stop", "step"});
    const int64_t stop = given[given[1].is_defined() ? 1 : 0].integer();
    const int64_t step = given[2].is_defined() ? given[2].integer() : 1;
    if (step == 0) fail("a range has a step of 0");
    List numbers;
    for (int64_t at = given[1].is_defined() ? given[0].integer() : 0; step > 0 ? at < stop : at > stop;
         at = arithmetic("+", at, step)) {
        spend(4 * sizeof(Value));  // a growing vector has room to spare
        numbers.push_back(Value::of_int(at));
    }
    return Value::of_list(std::move(numbers));
}

}  // namespace llmc::jinja
