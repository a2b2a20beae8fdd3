// The parsers' view of the tokens, and their first error. After an error the stream is at its end,
// so every rule of the grammar returns by itself.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "loaders/chat/jinja/lexer.h"
#include "loaders/chat/jinja/sandbox.h"

namespace lockstep::jinja {

class TokenStream {
 public:
  // Counts a level of recursion for as long as it lives.
  class Nested {
   public:
    explicit Nested(TokenStream& tokens) : tokens_(tokens) { tokens_.CheckDepth(++tokens_.depth_); }
    ~Nested() { --tokens_.depth_; }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;

   private:
    TokenStream& tokens_;
  };

  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }

  const Token& Peek(size_t ahead = 0) const {
    return place_ + ahead < tokens_.size() ? tokens_[place_ + ahead] : tokens_.back();
  }
  int line() const { return Peek().line; }

  // `spelling` is that of a name, a symbol or a tag's delimiter.
  bool At(std::string_view spelling) const { return Peek().spelling == spelling; }
  bool At(Token::Kind kind) const { return Peek().kind == kind; }

  const Token& Take() {
    const Token& token = Peek();
    ++place_;
    return token;
  }

  bool Skip(std::string_view spelling) {
    if (!At(spelling)) return false;
    ++place_;
    return true;
  }

  void Expect(std::string_view spelling) {
    if (!Skip(spelling)) Unexpected(absl::StrFormat("`%s`", spelling));
  }

  Value ExpectName() {
    if (!At(Token::kName)) Unexpected("a name");
    return Take().value;
  }

  void Unexpected(std::string_view expected) {
    std::string found = absl::StrFormat("`%s`", Peek().spelling);
    if (Peek().spelling.empty()) found = At(Token::kEnd) ? "the end of the template" : "a string";
    Fail("expected %s, found %s", expected, found);
  }

  template <typename... Args>
  void Refuse(const absl::FormatSpec<Args...>& what, const Args&... args) {
    Fail("%s", Unsupported(absl::StrFormat(what, args...)));
  }

  template <typename... Args>
  void Fail(const absl::FormatSpec<Args...>& format, const Args&... args) {
    if (ok()) status_ = ErrorAt(line(), absl::StrFormat(format, args...));
    place_ = tokens_.size();
  }

  void CheckDepth(int depth) {
    if (depth <= kMaxSyntaxDepth) return;
    Fail("the template is nested deeper than the limit of %d levels", kMaxSyntaxDepth);
  }

 private:
  const std::vector<Token> tokens_;
  size_t place_ = 0;
  int depth_ = 0;
  absl::Status status_;
};

}  // namespace lockstep::jinja
