// Jinja's operators, filters, tests and functions, and Python's methods, as far as chat templates use them. Each of
// these fails with the name of one that it does not know.
#pragma once
#include "llmc/jinja/value.h"

namespace llmc::jinja {

struct Arguments {
    List positional;
    Dict keywords;
};

Value apply_operator(const std::string& symbol, const Value& left, const Value& right);
Value slice(const Value& sequence, const Value& start, const Value& stop, const Value& step);
Value apply_filter(const std::string& name, const Value& value, const Arguments& arguments);
bool apply_test(const std::string& name, const Value& value, const Arguments& arguments);
Value call_method(const std::string& name, const Value& object, const Arguments& arguments);
bool is_function(const std::string& name);
Value call_function(const std::string& name, const Arguments& arguments);

// The arguments in the order of `parameters`. One that was not given is undefined.
List in_order(const std::string& callee, const Arguments& arguments, const std::vector<std::string_view>& parameters);

}  // namespace llmc::jinja
