#include "llmc/jinja/parser.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/jinja/lexer.h"

namespace llmc::jinja {
namespace {

using Kind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

constexpr int kDeepestNesting = 64, kTallestTree = 256;

// From the loosest binding to the tightest.
enum Level : uint8_t { kOr, kAnd, kNot, kComparison, kSum, kConcatenation, kProduct, kUnary };

class Parser {
public:
    explicit Parser(std::string_view source) : tokens_(tokens_of(source)) {}

    // Reads up to one of the tags `ends`, and stops at its name.
    Node block(Words ends) {
        const Nesting nesting(*this);
        Node body = node(Kind::Block);
        while (peek().kind != Token::Kind::End) {
            if (peek().kind == Token::Kind::Text) {
                add(body, constant(Value::of_text(take().text)));
            } else if (skip("{{")) {
                add(body, expression());
                expect("}}");
            } else {
                expect("{%");
                if (next_is(ends)) return body;
                add(body, statement());
                expect("%}");
            }
        }
        if (ends.size() > 0) refuse(fmt::format("{} is missing", *ends.begin()));
        return body;
    }

private:
    struct Nesting {
        explicit Nesting(Parser& parser) : depth(parser.depth_) {
            if (++depth > kDeepestNesting) parser.refuse("it is nested too deeply");
        }
        ~Nesting() { depth--; }
        int& depth;
    };

    [[noreturn]] void refuse(const std::string& why) const { fail("line {}: {}", peek().line, why); }
    [[noreturn]] void unexpected() const { refuse(fmt::format("'{:.40}' is not supported here", peek().text)); }

    const Token& peek(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
    const Token& take() { return tokens_[std::min(at_++, tokens_.size() - 1)]; }
    bool next_is(Words words, size_t ahead = 0) const {
        return peek(ahead).kind == Token::Kind::Symbol && std::count(words.begin(), words.end(), peek(ahead).text) > 0;
    }
    bool next_is_name() const {
        return peek().kind == Token::Kind::Symbol && (isalpha(uint8_t(peek().text[0])) || peek().text[0] == '_');
    }
    bool skip(std::string_view word) { return next_is({word}) && ++at_ > 0; }
    void expect(std::string_view word) {
        if (!skip(word)) unexpected();
    }
    std::string name() {
        if (!next_is_name()) unexpected();
        return take().text;
    }

    void add(Node& parent, Node part) const {
        parent.height = std::max(parent.height, part.height + 1);
        if (parent.height > kTallestTree) refuse("an expression is too long");
        parent.parts.push_back(std::move(part));
    }
    template <class... Parts>
    Node node(Kind kind, const std::string& name = "", Parts... parts) const {
        Node made{kind, peek().line, name, {}, {}};
        (add(made, std::move(parts)), ...);
        return made;
    }
    Node constant(Value value) const { return {Kind::Constant, peek().line, "", {}, std::move(value)}; }

    Node body_until(Words ends) { return expect("%}"), block(ends); }
    Node body_closed_by(std::string_view end) {
        Node body = body_until({end});
        return expect(end), std::move(body);
    }

    Node statement() {
        const std::string tag = name();
        if (tag == "if") return if_statement();
        if (tag == "for") return for_statement();
        if (tag == "macro") return macro_statement();
        if (tag == "generation") return node(Kind::Capture, "", body_closed_by("endgeneration"));
        if (tag == "break" || tag == "continue") return node(Kind::Jump, tag);
        if (tag != "set") refuse(fmt::format("the tag '{:.40}' is not supported here", tag));
        Node set = node(Kind::Set, "", target());
        add(set, skip("=") ? expression() : node(Kind::Capture, "", body_closed_by("endset")));
        return set;
    }

    Node if_statement() {
        Node choice = node(Kind::Choice);
        do {
            add(choice, binary(kOr));
            add(choice, body_until({"endif", "elif", "else"}));
        } while (skip("elif"));
        add(choice, skip("else") ? body_until({"endif"}) : node(Kind::Block));
        expect("endif");
        return choice;
    }

    Node for_statement() {
        Node loop = node(Kind::For, "", target());
        expect("in");
        add(loop, binary(kOr));
        add(loop, skip("if") ? expression() : constant(Value::of_bool(true)));
        add(loop, body_until({"endfor", "else"}));
        add(loop, skip("else") ? body_until({"endfor"}) : node(Kind::Block));
        expect("endfor");
        return loop;
    }

    Node macro_statement() {
        Node macro = node(Kind::Macro, name());
        for (expect("("); !skip(")"); separator(")")) {
            const std::string parameter = name();
            add(macro,
                node(Kind::Keyword, parameter, skip("=") ? expression() : constant(Value::undefined(parameter))));
        }
        add(macro, body_closed_by("endmacro"));
        return macro;
    }

    Node target() {
        Node first = node(Kind::Variable, name());
        if (skip(".")) return node(Kind::Item, "", std::move(first), constant(Value::of_text(name())));
        if (!next_is({","})) return first;
        Node names = node(Kind::Tuple, "", std::move(first));
        while (skip(",")) add(names, node(Kind::Variable, name()));
        return names;
    }

    void separator(std::string_view closer) {
        if (!next_is({closer})) expect(",");
    }

    Node expression() {
        const Nesting nesting(*this);
        Node result = binary(kOr);
        while (skip("if")) {
            Node condition = binary(kOr);
            result = node(Kind::Choice, "", std::move(condition), std::move(result));
            add(result, skip("else") ? expression() : constant({}));
        }
        return result;
    }

    bool next_is_operator(int level) const {
        switch (level) {
            case kOr: return next_is({"or"});
            case kAnd: return next_is({"and"});
            case kComparison:
                return next_is({"==", "!=", "<", "<=", ">", ">=", "in"}) || (next_is({"not"}) && next_is({"in"}, 1));
            case kSum: return next_is({"+", "-"});
            case kConcatenation: return next_is({"~"});
            case kProduct: return next_is({"*", "/", "//", "%"});
            default: return false;
        }
    }

    Node binary(int level) {
        if (level == kUnary) return filtered(unary());
        if (level == kNot && skip("not")) {
            const Nesting nesting(*this);
            return node(Kind::Operator, "not", binary(kNot));
        }
        Node left = binary(level + 1);
        for (int count = 0; next_is_operator(level); count++) {
            if (level == kComparison && count > 0) refuse("a chain of comparisons is not supported");
            const bool negated = skip("not");
            left = node(Kind::Operator, take().text, std::move(left));
            add(left, binary(level + 1));
            if (negated) left = node(Kind::Operator, "not", std::move(left));
        }
        return left;
    }

    Node unary() {
        if (!skip("-")) return postfix(primary());
        const Nesting nesting(*this);
        return node(Kind::Operator, "-", constant(Value::of_int(0)), unary());
    }

    Node primary() {
        if (peek().kind == Token::Kind::String) {
            std::string text;
            while (peek().kind == Token::Kind::String) text += take().text;
            return constant(Value::of_text(text));
        }
        if (peek().kind == Token::Kind::Number) {
            if (next_is({"."}, 1)) refuse("a number with a fraction is not supported");
            return integer();
        }
        if (skip("true") || skip("True")) return constant(Value::of_bool(true));
        if (skip("false") || skip("False")) return constant(Value::of_bool(false));
        if (skip("none") || skip("None")) return constant(Value::none());
        if (skip("[")) return items(Kind::List, "]");
        if (skip("{")) return items(Kind::Dict, "}");
        if (!skip("(")) return node(Kind::Variable, name());
        Node tuple = items(Kind::Tuple, ")");
        const Token& last = tokens_[at_ - 2];
        const bool only_groups = tuple.parts.size() == 1 && (last.kind != Token::Kind::Symbol || last.text != ",");
        return std::move(only_groups ? tuple.parts[0] : tuple);
    }

    Node integer() {
        const std::string& digits = peek().text;
        int64_t number = 0;
        const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
        if (error != std::errc() || *end != 0) unexpected();
        take();
        return constant(Value::of_int(number));
    }

    Node items(Kind kind, std::string_view closer) {
        Node list = node(kind);
        for (; !skip(closer); separator(closer)) {
            add(list, expression());
            if (kind == Kind::Dict) expect(":"), add(list, expression());
        }
        return list;
    }

    Node with_arguments(Node call) {
        if (!skip("(")) return call;
        for (; !skip(")"); separator(")")) {
            const std::string keyword = next_is({"="}, 1) ? name() : "";
            if (!keyword.empty()) expect("=");
            add(call, keyword.empty() ? expression() : node(Kind::Keyword, keyword, expression()));
        }
        return call;
    }

    Node postfix(Node value) {
        if (value.kind == Kind::Variable && next_is({"("})) value = with_arguments(node(Kind::Call, value.name));
        while (next_is({".", "["})) {
            if (take().text == "[") {
                value = subscript(std::move(value));
            } else if (next_is({"("}, 1)) {
                value = with_arguments(node(Kind::Method, name(), std::move(value)));
            } else {
                Node key = peek().kind == Token::Kind::Number ? integer() : constant(Value::of_text(name()));
                value = node(Kind::Item, "", std::move(value), std::move(key));
            }
        }
        return value;
    }

    Node subscript(Node value) {
        const auto bound = [&] { return next_is({":", "]"}) ? constant(Value::none()) : expression(); };
        Node access = node(Kind::Item, "", std::move(value), bound());
        if (next_is({":"})) access.kind = Kind::Slice;
        while (access.kind == Kind::Slice && access.parts.size() < 4)
            add(access, skip(":") ? bound() : constant(Value::none()));
        expect("]");
        return access;
    }

    Node filtered(Node value) {
        while (next_is({"|", "is"})) {
            if (take().text == "|") {
                value = with_arguments(node(Kind::Filter, name(), std::move(value)));
                continue;
            }
            const bool negated = skip("not");
            value = node(Kind::Test, name(), std::move(value));
            const bool has_bare_argument = peek().kind == Token::Kind::String || peek().kind == Token::Kind::Number ||
                                           next_is({"["}) || (next_is_name() && !next_is({"else", "or", "and"}));
            if (has_bare_argument) add(value, postfix(primary()));
            value = with_arguments(std::move(value));
            if (negated) value = node(Kind::Operator, "not", std::move(value));
        }
        return value;
    }

    std::vector<Token> tokens_;
    size_t at_ = 0;
    int depth_ = 0;
};

}  // namespace

Node parse(std::string_view source) { return Parser(source).block({}); }

}  // namespace llmc::jinja
