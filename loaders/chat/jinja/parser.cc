#include "loaders/chat/jinja/parser.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "loaders/chat/jinja/expression_parser.h"
#include "loaders/chat/jinja/scopes.h"

namespace lockstep::jinja {
namespace {

class StatementParser {
 public:
  explicit StatementParser(TokenStream& tokens) : tokens_(tokens) {}

  // Stops at the name of a tag that is among `ends`, or at the end of the template.
  Body Statements(std::initializer_list<std::string_view> ends) {
    const TokenStream::Nested nested(tokens_);
    Body body;
    while (!tokens_.At(Token::kEnd)) {
      const Token& token = tokens_.Take();
      if (token.kind == Token::kBlockBegin &&
          std::ranges::count(ends, tokens_.Peek().spelling) > 0) {
        return body;
      }
      Statement& statement = body.statements.emplace_back(Statement{.line = token.line});
      if (token.kind == Token::kData) {
        statement.expression = {.line = token.line, .value = token.value};
      } else if (token.kind == Token::kPrintBegin) {
        statement.expression = ParseExpressions(tokens_, /*conditional=*/true);
        tokens_.Expect("}}");
      } else {
        Tag(statement);
        tokens_.Expect("%}");
      }
    }
    if (!std::empty(ends)) tokens_.Unexpected(absl::StrFormat("`%s`", *std::rbegin(ends)));
    return body;
  }

 private:
  // What follows the tag that is open.
  Body Block(std::initializer_list<std::string_view> ends) {
    tokens_.Skip(":");
    tokens_.Expect("%}");
    return Statements(ends);
  }

  // The same, for a body that has one end. `in_loop` says whether it may `break`.
  Body BlockUntil(std::string_view end, bool in_loop) {
    const bool outer = std::exchange(in_loop_, in_loop);
    Body body = Block({end});
    in_loop_ = outer;
    tokens_.Expect(end);
    return body;
  }

  void Tag(Statement& statement) {
    constexpr std::string_view kOtherTags[] = {"autoescape", "block", "call",   "extends",
                                               "filter",     "from",  "import", "include",
                                               "print",      "with"};
    if (tokens_.Skip("if")) return If(statement);
    if (tokens_.Skip("for")) return For(statement);
    if (tokens_.Skip("set")) return Set(statement);
    if (tokens_.Skip("macro")) return Macro(statement);
    if (tokens_.Skip("generation")) {
      statement.kind = Statement::kScope;
      statement.body = BlockUntil("endgeneration", /*in_loop=*/false);
    } else if (tokens_.At("break") || tokens_.At("continue")) {
      if (!in_loop_) tokens_.Fail("`%s` is outside a loop", tokens_.Peek().spelling);
      statement.kind =
          tokens_.Take().spelling == "break" ? Statement::kBreak : Statement::kContinue;
    } else if (std::ranges::count(kOtherTags, tokens_.Peek().spelling) > 0) {
      tokens_.Refuse("the tag `%s`", tokens_.Peek().spelling);
    } else {
      tokens_.Unexpected("a tag that can stand here");
    }
  }

  void If(Statement& statement) {
    statement.kind = Statement::kIf;
    do {
      Branch& branch = statement.branches.emplace_back();
      branch.condition = ParseExpressions(tokens_, /*conditional=*/false);
      branch.body = Block({"elif", "else", "endif"});
    } while (tokens_.Skip("elif"));
    if (tokens_.Skip("else")) statement.otherwise = Block({"endif"});
    tokens_.Expect("endif");
  }

  void For(Statement& statement) {
    statement.kind = Statement::kFor;
    statement.target = Names();
    tokens_.Expect("in");
    statement.expression = ParseExpressions(tokens_, /*conditional=*/false);
    if (tokens_.Skip("if")) statement.filter = ParseExpression(tokens_);
    if (tokens_.At("recursive")) tokens_.Refuse("a recursive loop");
    const bool outer = std::exchange(in_loop_, true);
    statement.body = Block({"else", "endfor"});
    in_loop_ = outer;
    if (tokens_.Skip("else")) statement.otherwise = Block({"endfor"});
    tokens_.Expect("endfor");
  }

  void Set(Statement& statement) {
    statement.target = Names();
    if (!statement.target.unpacks && tokens_.Skip(".")) {
      statement.target.attribute = tokens_.ExpectName();
    }
    if (tokens_.Skip("=")) {
      statement.kind = Statement::kSet;
      statement.expression = ParseExpressions(tokens_, /*conditional=*/true);
      return;
    }
    if (tokens_.At("|")) tokens_.Refuse("a filter on a `set` block");
    if (tokens_.At(",") || tokens_.At(".")) tokens_.Refuse("unpacking into a namespace");
    statement.kind = Statement::kSetBlock;
    statement.body = BlockUntil("endset", in_loop_);
  }

  void Macro(Statement& statement) {
    statement.kind = Statement::kMacro;
    statement.target.names = {NewName()};
    std::vector<MacroParameter>& parameters = statement.parameters;
    absl::flat_hash_set<std::string_view> names;
    tokens_.Expect("(");
    while (tokens_.ok() && !tokens_.Skip(")")) {
      if (!parameters.empty()) tokens_.Expect(",");
      const bool needs_default = !parameters.empty() && parameters.back().otherwise;
      MacroParameter& parameter = parameters.emplace_back(MacroParameter{NewName()});
      if (!names.insert(parameter.name.text()).second) tokens_.Fail("a parameter is named twice");
      if (needs_default && !tokens_.At("=")) tokens_.Unexpected("a default value");
      if (tokens_.Skip("=")) parameter.otherwise = ParseExpression(tokens_);
    }
    statement.body = BlockUntil("endmacro", /*in_loop=*/false);
  }

  // A name that is given a value.
  Value NewName() {
    constexpr std::string_view kReserved[] = {"true", "false", "none", "True",  "False",
                                              "None", "loop",  "self", "caller"};
    if (std::ranges::count(kReserved, tokens_.Peek().spelling) > 0) {
      tokens_.Refuse("assigning to `%s`", tokens_.Peek().spelling);
    }
    return tokens_.ExpectName();
  }

  Target Names() {
    Target target;
    const bool parenthesized = tokens_.Skip("(");
    do {
      if (tokens_.At("(")) tokens_.Refuse("nested unpacking");
      target.names.push_back(NewName());
      target.unpacks |= tokens_.At(",");
    } while (tokens_.Skip(",") && !(parenthesized && tokens_.At(")")));
    if (parenthesized) tokens_.Expect(")");
    if (parenthesized && tokens_.At(".")) tokens_.Unexpected("`=`");
    return target;
  }

  TokenStream& tokens_;
  bool in_loop_ = false;
};

}  // namespace

absl::StatusOr<Body> ParseTemplate(std::string_view source) {
  LS_ASSIGN_OR_RETURN(std::vector<Token> lexed, Tokenize(source));
  TokenStream tokens(std::move(lexed));
  Body body = StatementParser(tokens).Statements({});
  LS_RETURN_IF_ERROR(tokens.status());
  LS_RETURN_IF_ERROR(AnalyzeScopes(body));
  return body;
}

}  // namespace lockstep::jinja
