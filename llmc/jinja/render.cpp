#include "llmc/jinja/render.h"

#include <map>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/jinja/builtins.h"
#include "llmc/jinja/parser.h"

namespace llmc::jinja {
namespace {

using Kind = Node::Kind;

constexpr size_t kMostSourceBytes = 256 << 10;
constexpr int kDeepestEvaluation = 400;

struct Scope {
    const Scope* outer;
    Dict variables;
};

class Interpreter {
public:
    explicit Interpreter(const Dict& variables) : globals_{nullptr, variables} {}

    std::string render(const Node& root) try {
        evaluate(root, globals_);
        return std::move(output_);
    } catch (const Error& error) {
        fail("line {}: {}", line_, error.what());
    }

private:
    // A statement prints for itself, and its value is undefined, which prints as nothing.
    Value evaluate(const Node& node, Scope& scope) {
        spend(kStepCost);
        if (++depth_ > kDeepestEvaluation) fail("its macros call each other too deeply");
        line_ = node.line;
        Value value = value_of(node, scope);
        depth_--;
        return value;
    }

    Value value_of(const Node& node, Scope& scope) {
        const auto part = [&](size_t index) { return evaluate(node.parts[index], scope); };
        switch (node.kind) {
            case Kind::Constant: return node.constant;
            case Kind::Variable: return look_up(node.name, scope);
            case Kind::List: return Value::of_list(arguments_of(node, 0, scope).positional);
            case Kind::Tuple: return Value::of_list(arguments_of(node, 0, scope).positional, Value::Kind::Tuple);
            case Kind::Item: return part(0).at(part(1));
            case Kind::Slice: return slice(part(0), part(1), part(2), part(3));
            case Kind::Operator: return operate(node, scope);
            case Kind::Call: return call(node.name, arguments_of(node, 0, scope));
            case Kind::Method: return call_method(node.name, part(0), arguments_of(node, 1, scope));
            case Kind::Filter: return apply_filter(node.name, part(0), arguments_of(node, 1, scope));
            case Kind::Test: return Value::of_bool(apply_test(node.name, part(0), arguments_of(node, 1, scope)));
            case Kind::Keyword: return part(0);
            case Kind::Capture: return capture(node.parts[0], {&scope, {}});
            case Kind::Dict: {
                Dict members;
                for (size_t at = 0; at < node.parts.size(); at += 2) assign(members, part(at).text(), part(at + 1));
                return Value::of_dict(std::move(members));
            }
            case Kind::Choice: {
                size_t at = 0;
                while (at + 1 < node.parts.size() && !part(at).is_true()) at += 2;
                return part(std::min(at + 1, node.parts.size() - 1));
            }
            case Kind::Block:
                for (size_t at = 0; at < node.parts.size() && jump_.empty(); at++) {
                    const std::string text = part(at).printed();
                    spend(text.size());
                    output_ += text;
                }
                break;
            case Kind::Set: set(node.parts[0], part(1), scope); break;
            case Kind::For: loop(node, scope); break;
            case Kind::Macro:
                if (&scope != &globals_) fail("a macro inside a loop or another macro is not supported");
                macros_[node.name] = &node;
                break;
            case Kind::Jump: jump_ = node.name; break;
        }
        return {};
    }

    Value look_up(const std::string& name, const Scope& innermost) const {
        for (const Scope* scope = &innermost; scope; scope = scope->outer) {
            if (const Value* value = find(scope->variables, name)) return *value;
        }
        // Templates ask whether a function exists before they call it.
        if (is_function(name) || macros_.count(name)) return Value::of_dict({}, Value::Kind::Namespace);
        return Value::undefined(name);
    }

    Arguments arguments_of(const Node& node, size_t first, Scope& scope) {
        Arguments arguments;
        for (size_t at = first; at < node.parts.size(); at++) {
            const Node& part = node.parts[at];
            if (part.kind == Kind::Keyword) {
                assign(arguments.keywords, part.name, evaluate(part, scope));
            } else {
                arguments.positional.push_back(evaluate(part, scope));
            }
        }
        return arguments;
    }

    Value operate(const Node& node, Scope& scope) {
        Value left = evaluate(node.parts[0], scope);
        if (node.name == "not") return Value::of_bool(!left.is_true());
        if (node.name != "and" && node.name != "or")
            return apply_operator(node.name, left, evaluate(node.parts[1], scope));
        return left.is_true() == (node.name == "or") ? left : evaluate(node.parts[1], scope);
    }

    Value capture(const Node& body, Scope scope) {
        std::string before = std::exchange(output_, {});
        evaluate(body, scope);
        return Value::of_text(std::exchange(output_, std::move(before)));
    }

    Value call(const std::string& name, const Arguments& arguments) {
        if (!macros_.count(name)) return call_function(name, arguments);
        const std::vector<Node>& parts = macros_[name]->parts;
        std::vector<std::string_view> parameters;
        for (size_t at = 0; at + 1 < parts.size(); at++) parameters.push_back(parts[at].name);
        const List given = in_order(name, arguments, parameters);
        Scope scope{&globals_, {}};
        for (size_t at = 0; at < given.size(); at++) {
            const bool is_given = at < arguments.positional.size() || find(arguments.keywords, parameters[at]);
            assign(scope.variables, parts[at].name, is_given ? given[at] : evaluate(parts[at], scope));
        }
        return capture(parts.back(), std::move(scope));
    }

    void set(const Node& target, const Value& value, Scope& scope) {
        if (target.kind == Kind::Variable) return assign(scope.variables, target.name, value);
        if (target.kind == Kind::Item) {
            const Value space = evaluate(target.parts[0], scope);
            if (space.kind != Value::Kind::Namespace) fail("{} is used as a namespace", space.describe());
            if (value.kind == space.kind) fail("a namespace inside another value is not supported");
            return assign(*space.members, target.parts[1].constant.text(), value);
        }
        const List values = value.elements();
        if (values.size() != target.parts.size()) fail("{} values go to {} names", values.size(), target.parts.size());
        for (size_t at = 0; at < values.size(); at++) set(target.parts[at], values[at], scope);
    }

    void loop(const Node& node, Scope& outer) {
        const Node &target = node.parts[0], &condition = node.parts[2], &body = node.parts[3];
        List items;
        for (const Value& item : evaluate(node.parts[1], outer).elements()) {
            Scope scope{&outer, {}};
            set(target, item, scope);
            if (evaluate(condition, scope).is_true()) items.push_back(item);
        }
        const auto size = int64_t(items.size());
        bool completed_a_turn = false;
        for (int64_t at = 0; at < size; at++) {
            const Value state = Value::of_dict({{"index", Value::of_int(at + 1)},
                                                {"index0", Value::of_int(at)},
                                                {"revindex", Value::of_int(size - at)},
                                                {"revindex0", Value::of_int(size - at - 1)},
                                                {"first", Value::of_bool(at == 0)},
                                                {"last", Value::of_bool(at == size - 1)},
                                                {"length", Value::of_int(size)},
                                                {"previtem", at > 0 ? items[at - 1] : Value()},
                                                {"nextitem", at + 1 < size ? items[at + 1] : Value()}});
            Scope scope{&outer, {{"loop", state}}};
            set(target, items[at], scope);
            evaluate(body, scope);
            completed_a_turn |= jump_.empty();
            if (std::exchange(jump_, "") == "break") break;
        }
        if (Scope scope{&outer, {}}; !completed_a_turn) evaluate(node.parts[4], scope);
    }

    Scope globals_;
    std::map<std::string, const Node*> macros_;
    std::string output_;
    std::string jump_;  // a `break` or a `continue` on its way to its loop
    int depth_ = 0, line_ = 1;
};

}  // namespace

std::string render(std::string_view source, const Dict& variables) {
    if (source.size() > kMostSourceBytes) fail("it is over the limit of 256 KiB");
    // Whatever this rendering leaves of the budget, the caller's next values start with all of it.
    const struct Renewal {
        ~Renewal() { renew_budget(); }
    } renewal;
    return Interpreter(variables).render(parse(source));
}

}  // namespace llmc::jinja
