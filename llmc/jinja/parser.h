// From a Jinja template's text to its tree.
#pragma once
#include "llmc/jinja/value.h"

namespace llmc::jinja {

struct Node {
    // Beside each kind: what its `name` is, and its parts.
    enum class Kind : uint8_t {
        Constant,
        Variable,  // its name
        List,      // the items
        Tuple,     // the items
        Dict,      // keys and values in turn
        Item,      // the container, the key
        Slice,     // the sequence, start, stop, step
        Operator,  // its symbol; one operand or two
        Choice,    // conditions and results in turn, then the result if none holds: both an `if` tag and `a if b`
        Call,      // the function; the arguments
        Method,    // the method; the object, the arguments
        Filter,    // the filter; the value, the arguments
        Test,      // the test; the value, the arguments
        Keyword,   // the argument's name; its value
        Block,     // whatever is printed or done, in order
        Capture,   // a Block whose output is a value
        Set,       // the target, the value
        For,       // the target, the sequence, the condition, the body, the `else` body
        Macro,     // its name; a Keyword for each parameter, then the body
        Jump,      // "break" or "continue"
    };

    Kind kind;
    int line;
    std::string name;
    std::vector<Node> parts;
    Value constant;
    int height = 0;
};

Node parse(std::string_view source);

}  // namespace llmc::jinja
