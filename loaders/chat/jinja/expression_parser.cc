// Recursive descent, with the rules in the order of their precedence, the loosest first.

#include "loaders/chat/jinja/expression_parser.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "loaders/chat/jinja/arithmetic.h"

namespace lockstep::jinja {
namespace {

class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  Expression Tuple(bool conditional) {
    Expression first = conditional ? Conditional() : Or();
    if (!tokens_.At(",")) return first;
    Expression tuple = Node(Expression::kTuple, std::move(first));
    while (tokens_.Skip(",") && !tokens_.At(")") && !tokens_.At("}}") && !tokens_.At("%}")) {
      Attach(tuple, conditional ? Conditional() : Or());
    }
    return tuple;
  }

  Expression Conditional() {
    const TokenStream::Nested nested(tokens_);
    Expression result = Or();
    while (tokens_.Skip("if")) {
      result = Node(Expression::kConditional, std::move(result));
      Attach(result, Or());
      Attach(result, tokens_.Skip("else") ? Conditional() : Literal(Value()));
    }
    return result;
  }

 private:
  using Arithmetic = decltype(Expression::arithmetic);

  Expression Literal(Value value) const {
    return {.kind = Expression::kLiteral, .line = tokens_.line(), .value = std::move(value)};
  }

  Expression Node(Expression::Kind kind) const { return {.kind = kind, .line = tokens_.line()}; }

  Expression Node(Expression::Kind kind, Expression&& operand, Value value = {}) {
    Expression node{.kind = kind, .line = tokens_.line(), .value = std::move(value)};
    Attach(node, std::move(operand));
    return node;
  }

  // A chain such as a + b + c grows the tree without recursion, so heights are limited too.
  void Attach(Expression& node, Expression&& operand) {
    node.height = std::max(node.height, operand.height + 1);
    tokens_.CheckDepth(node.height);
    node.operands.push_back(std::move(operand));
  }

  // Operands of `rule` with `separator` between them, as one node.
  Expression Chain(Expression::Kind kind, std::string_view separator,
                   Expression (ExpressionParser::*rule)()) {
    Expression first = (this->*rule)();
    if (!tokens_.At(separator)) return first;
    Expression chain = Node(kind, std::move(first));
    while (tokens_.Skip(separator)) Attach(chain, (this->*rule)());
    return chain;
  }

  // The same for operators that group from the left.
  Expression Operations(std::initializer_list<std::pair<std::string_view, Arithmetic>> operators,
                        Expression (ExpressionParser::*rule)()) {
    Expression result = (this->*rule)();
    while (true) {
      const auto* found = std::ranges::find_if(
          operators, [this](const auto& candidate) { return tokens_.At(candidate.first); });
      if (found == operators.end()) return result;
      result = Node(Expression::kArithmetic, std::move(result));
      result.arithmetic = found->second;
      tokens_.Take();
      Attach(result, (this->*rule)());
    }
  }

  Expression Or() { return Chain(Expression::kOr, "or", &ExpressionParser::And); }
  Expression And() { return Chain(Expression::kAnd, "and", &ExpressionParser::Not); }

  Expression Not() {
    if (!tokens_.Skip("not")) return Compare();
    const TokenStream::Nested nested(tokens_);
    return Node(Expression::kNot, Not());
  }

  bool AtComparison() const {
    constexpr std::string_view kOperators[] = {"==", "!=", "<", "<=", ">", ">=", "in"};
    return std::ranges::count(kOperators, tokens_.Peek().spelling) > 0 ||
           (tokens_.At("not") && tokens_.Peek(1).spelling == "in");
  }

  Expression Compare() {
    Expression first = Sum();
    if (!AtComparison()) return first;
    Expression chain = Node(Expression::kCompare, std::move(first));
    while (AtComparison()) {
      const Value negated = Value::Bool(tokens_.Skip("not"));
      const Builtin* test = FindBuiltin(Tests(), tokens_.Take().spelling);
      Attach(chain, Node(Expression::kComparison, Sum(), negated));
      chain.operands.back().builtin = test;
    }
    return chain;
  }

  Expression Sum() { return Operations({{"+", Add}, {"-", Subtract}}, &ExpressionParser::Concat); }
  Expression Concat() { return Chain(Expression::kConcat, "~", &ExpressionParser::Product); }

  Expression Product() {
    return Operations({{"*", Multiply}, {"/", Divide}, {"//", FloorDivide}, {"%", Modulo}},
                      &ExpressionParser::Filtered);
  }

  Expression Filtered() {
    Expression result = Signed();
    while (tokens_.At("|") || tokens_.At("is") || tokens_.At("(")) {
      if (tokens_.Skip("|")) {
        ApplyFilter(result);
      } else if (tokens_.Skip("is")) {
        ApplyTest(result);
      } else {
        ApplyCall(result);
      }
    }
    if (tokens_.At("**")) tokens_.Refuse("the operator **");
    return result;
  }

  Expression Signed() {
    if (!tokens_.At("-") && !tokens_.At("+")) return Postfix();
    const TokenStream::Nested nested(tokens_);
    const Value sign = Value::Int(tokens_.Take().spelling == "-" ? -1 : 1);
    Expression result = Node(Expression::kArithmetic, Literal(sign));
    result.arithmetic = ApplySign;
    Attach(result, Signed());
    return result;
  }

  Expression Postfix() {
    Expression result = Primary();
    while (tokens_.At(".") || tokens_.At("[") || tokens_.At("(")) {
      if (tokens_.Skip(".")) {
        ApplyDot(result);
      } else if (tokens_.Skip("[")) {
        ApplySubscript(result);
      } else {
        ApplyCall(result);
      }
    }
    return result;
  }

  Expression Primary() {
    if (tokens_.At(Token::kName)) return NameOrConstant();
    if (tokens_.At(Token::kNumber)) return Literal(tokens_.Take().value);
    if (tokens_.At(Token::kString)) {
      std::string text;
      while (tokens_.At(Token::kString)) text += tokens_.Take().value.text();
      return Literal(Value::Constant(std::move(text)));
    }
    if (tokens_.Skip("[")) return Collection(Expression::kList, "]");
    if (tokens_.Skip("{")) return Collection(Expression::kDict, "}");
    if (!tokens_.Skip("(")) tokens_.Unexpected("an expression");
    if (!tokens_.ok() || tokens_.Skip(")")) return Node(Expression::kTuple);
    Expression inner = Tuple(/*conditional=*/true);
    tokens_.Expect(")");
    return inner;
  }

  Expression NameOrConstant() {
    if (tokens_.At("self")) tokens_.Refuse("`self`");
    if (tokens_.Skip("true") || tokens_.Skip("True")) return Literal(Value::Bool(true));
    if (tokens_.Skip("false") || tokens_.Skip("False")) return Literal(Value::Bool(false));
    if (tokens_.Skip("none") || tokens_.Skip("None")) return Literal(Value::None());
    Expression variable = Node(Expression::kVariable);
    variable.value = tokens_.Take().value;
    return variable;
  }

  // Calls `item` up to `close`. Commas stand between the items, and one may follow the last.
  void Items(std::string_view close, const auto& item) {
    while (tokens_.ok() && !tokens_.At(close)) {
      item();
      if (!tokens_.Skip(",")) break;
    }
    tokens_.Expect(close);
  }

  Expression Collection(Expression::Kind kind, std::string_view close) {
    Expression collection = Node(kind);
    Items(close, [&] {
      Attach(collection, Conditional());
      if (kind != Expression::kDict) return;
      tokens_.Expect(":");
      Attach(collection, Conditional());
    });
    return collection;
  }

  void ApplyDot(Expression& subject) {
    if (tokens_.Peek().value.is(Value::kInt)) {
      subject = Node(Expression::kItem, std::move(subject));
      Attach(subject, Literal(tokens_.Take().value));
      return;
    }
    if (tokens_.Peek().spelling.starts_with("__")) {
      tokens_.Refuse("the attribute `%s`", tokens_.Peek().spelling);
    }
    subject = Node(Expression::kAttribute, std::move(subject));
    subject.value = tokens_.ExpectName();
  }

  void ApplySubscript(Expression& subject) {
    const auto bound = [this] {
      return tokens_.At(":") || tokens_.At("]") ? Literal(Value::None()) : Conditional();
    };
    subject = Node(Expression::kItem, std::move(subject));
    if (tokens_.At("]")) tokens_.Unexpected("an index");
    Attach(subject, bound());
    if (tokens_.Skip(":")) {
      subject.kind = Expression::kSlice;
      Attach(subject, bound());
      Attach(subject, tokens_.Skip(":") ? bound() : Literal(Value::None()));
    }
    if (tokens_.At(",")) tokens_.Refuse("a comma in a subscript");
    tokens_.Expect("]");
  }

  void ApplyCall(Expression& subject) {
    subject = Node(Expression::kCall, std::move(subject));
    AttachArguments(subject);
  }

  void AttachArguments(Expression& call) {
    absl::flat_hash_set<std::string_view> names;
    bool unpacked = false;
    tokens_.Expect("(");
    Items(")", [&] {
      if (tokens_.At("*")) tokens_.Refuse("an argument with *");
      if (unpacked) tokens_.Fail("no argument may follow one with **");
      if (tokens_.Skip("**")) {
        unpacked = true;
        Attach(call, Node(Expression::kKeywords, Conditional()));
      } else if (tokens_.At(Token::kName) && tokens_.Peek(1).spelling == "=") {
        const Token& name = tokens_.Take();
        if (!names.insert(name.spelling).second) tokens_.Fail("an argument is named twice");
        tokens_.Take();
        Attach(call, Node(Expression::kKeyword, Conditional(), name.value));
      } else {
        if (!names.empty()) tokens_.Fail("an argument without a name follows one with a name");
        Attach(call, Conditional());
      }
    });
  }

  void ApplyBuiltin(Expression& subject, const Builtin* builtin, std::string_view sort) {
    if (builtin == nullptr && tokens_.At(Token::kName)) {
      tokens_.Refuse("the %s `%s`", sort, tokens_.Peek().spelling);
    }
    subject = Node(Expression::kBuiltin, std::move(subject));
    subject.builtin = builtin;
    tokens_.ExpectName();
  }

  void ApplyFilter(Expression& subject) {
    ApplyBuiltin(subject, FindFilter(tokens_.Peek().spelling), "filter");
    if (tokens_.At("(")) AttachArguments(subject);
  }

  // One argument needs no parentheses, so even a word such as `if` is taken for one.
  void ApplyTest(Expression& subject) {
    const bool negated = tokens_.Skip("not");
    ApplyBuiltin(subject, FindBuiltin(Tests(), tokens_.Peek().spelling), "test");
    const bool at_word =
        tokens_.At(Token::kName) && !tokens_.At("else") && !tokens_.At("or") && !tokens_.At("and");
    if (tokens_.At("is")) tokens_.Fail("a test cannot follow a test");
    if (tokens_.At("(")) {
      AttachArguments(subject);
    } else if (at_word || tokens_.At(Token::kString) || tokens_.At(Token::kNumber) ||
               tokens_.At("[") || tokens_.At("{")) {
      Attach(subject, Postfix());
    }
    if (negated) subject = Node(Expression::kNot, std::move(subject));
  }

  TokenStream& tokens_;
};

}  // namespace

Expression ParseExpression(TokenStream& tokens) { return ExpressionParser(tokens).Conditional(); }

Expression ParseExpressions(TokenStream& tokens, bool conditional) {
  return ExpressionParser(tokens).Tuple(conditional);
}

}  // namespace lockstep::jinja
