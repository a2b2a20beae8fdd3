#include "loaders/chat/jinja/scopes.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"

namespace lockstep::jinja {
namespace {

class ScopeAnalysis {
 public:
  // `owner` is the statement whose body it is, or null.
  ScopeAnalysis(const ScopeAnalysis* outer, const Statement* owner, absl::Status& status)
      : outer_(outer), owner_(owner), status_(status) {}

  // An inner scope is analysed last, since all that this one mentions counts for it.
  void Run(Body& body) && {
    if (owner_ != nullptr && owner_->kind == Statement::kFor) {
      for (const Value& name : owner_->target.names) mentioned_.insert(name.text());
    }
    if (owner_ != nullptr) {
      for (const MacroParameter& parameter : owner_->parameters) {
        mentioned_.insert(parameter.name.text());
      }
      for (const MacroParameter& parameter : owner_->parameters) {
        if (parameter.otherwise) Read(*parameter.otherwise);
      }
    }
    Visit(body, /*conditional=*/false);
    body.hidden = std::move(hidden_);
    for (Statement* inner : inner_) {
      ScopeAnalysis(this, inner, status_).Run(inner->body);
      ScopeAnalysis(this, nullptr, status_).Run(inner->otherwise);
      if (inner->filter) ScopeAnalysis(this, nullptr, status_).Read(*inner->filter);
    }
  }

 private:
  void Visit(Body& body, bool conditional) {
    for (Statement& statement : body.statements) {
      Read(statement.expression);
      const Statement::Kind kind = statement.kind;
      if (kind == Statement::kIf) {
        for (Branch& branch : statement.branches) {
          Read(branch.condition);
          Visit(branch.body, /*conditional=*/true);
        }
        Visit(statement.otherwise, /*conditional=*/true);
      }
      if (kind == Statement::kSet || kind == Statement::kSetBlock || kind == Statement::kMacro) {
        const bool hides = !conditional && !statement.target.attribute.is_string();
        for (const Value& name : statement.target.names) {
          if (hides && !IsMentioned(name.text())) hidden_.push_back(name);
          mentioned_.insert(name.text());
        }
      }
      if (kind == Statement::kFor || kind == Statement::kSetBlock || kind == Statement::kMacro ||
          kind == Statement::kScope) {
        inner_.push_back(&statement);
      }
    }
  }

  void Read(const Expression& expression) {
    for (const Expression& operand : expression.operands) Read(operand);
    if (expression.kind != Expression::kVariable) return;
    const std::string_view name = expression.value.text();
    if ((name == "varargs" || name == "kwargs" || name == "caller") && IsImplicitParameter(name)) {
      status_.Update(ErrorAt(expression.line, Unsupported(absl::StrFormat("`%s`", name))));
    }
    mentioned_.insert(name);
  }

  bool IsMentioned(std::string_view name) const {
    return mentioned_.contains(name) || (outer_ != nullptr && outer_->IsMentioned(name));
  }

  // Jinja2 gives a macro or a `generation` block each of these names that it uses and does not
  // declare.
  bool IsImplicitParameter(std::string_view name) const {
    if (owner_ != nullptr &&
        (owner_->kind == Statement::kMacro || owner_->kind == Statement::kScope)) {
      const auto declares = [&](const MacroParameter& own) { return own.name.text() == name; };
      return std::ranges::none_of(owner_->parameters, declares);
    }
    return outer_ != nullptr && outer_->IsImplicitParameter(name);
  }

  const ScopeAnalysis* const outer_;
  const Statement* const owner_;
  absl::Status& status_;
  absl::flat_hash_set<std::string_view> mentioned_;
  std::vector<Value> hidden_;
  std::vector<Statement*> inner_;
};

}  // namespace

absl::Status AnalyzeScopes(Body& root) {
  absl::Status status;
  ScopeAnalysis(nullptr, nullptr, status).Run(root);
  return status;
}

}  // namespace lockstep::jinja
