#include "loaders/chat/jinja/evaluator.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "loaders/chat/jinja/format.h"
#include "loaders/chat/jinja/lookup.h"
#include "loaders/chat/jinja/loop.h"

namespace lockstep::jinja {
namespace {

struct Scope {
  const Scope* outer = nullptr;
  absl::flat_hash_map<std::string_view, Value> variables;  // The template owns the names.
};

// Its scope is alive while the macro can be reached, because only that scope and those inside it
// can hold it.
struct Macro final : Object {
  Macro(const Statement& definition, const Scope& scope, Sandbox& sandbox)
      : Object(&sandbox), definition(definition), scope(scope) {}

  const Statement& definition;
  const Scope& scope;
};

class Evaluator {
 public:
  enum class Flow { kOnward, kBreak, kContinue };

  Evaluator(const Dict& variables, Sandbox& sandbox) : variables_(variables), sandbox_(sandbox) {}

  // `scope` is the body's own.
  Flow Enter(const Body& body, Scope& scope, Text& out) {
    sandbox_.Step(1 + body.hidden.size());
    for (const Value& name : body.hidden) {
      scope.variables.emplace(name.text(), Value::Undefined(name));
    }
    return Run(body, scope, out);
  }

 private:
  // Counts a level of recursion for as long as it lives.
  class Descent {
   public:
    Descent(int& depth, int limit, const char* what, Sandbox& sandbox) : depth_(depth) {
      if (++depth_ > limit) {
        sandbox.Fail("%s are nested deeper than the limit of %d levels", what, limit);
      }
    }
    ~Descent() { --depth_; }
    Descent(const Descent&) = delete;
    Descent& operator=(const Descent&) = delete;

   private:
    int& depth_;
  };

  Descent Descend() { return {depth_, kMaxEvaluationDepth, "blocks and expressions", sandbox_}; }

  // The sandbox, once the operands are known and errors belong to this line again.
  Sandbox& At(int line) {
    sandbox_.set_line(line);
    return sandbox_;
  }

  Flow Run(const Body& body, Scope& scope, Text& out) {
    const Descent descent = Descend();
    for (const Statement& statement : body.statements) {
      if (!At(statement.line).Step()) break;
      if (const Flow flow = Execute(statement, scope, out); flow != Flow::kOnward) return flow;
    }
    return Flow::kOnward;
  }

  Flow Execute(const Statement& statement, Scope& scope, Text& out) {
    switch (statement.kind) {
      case Statement::kPrint: {
        const Value value = Evaluate(statement.expression, scope);
        AppendStr(value, out, At(statement.line));
        break;
      }
      case Statement::kIf:
        for (const Branch& branch : statement.branches) {
          if (Evaluate(branch.condition, scope).IsTrue()) return Run(branch.body, scope, out);
        }
        return Run(statement.otherwise, scope, out);
      case Statement::kFor:
        return For(statement, scope, out);
      case Statement::kSet:
        Assign(statement, Evaluate(statement.expression, scope), scope);
        break;
      case Statement::kSetBlock:
        return SetBlock(statement, scope);
      case Statement::kMacro:
        Assign(statement, {Value::kMacro, std::make_shared<Macro>(statement, scope, sandbox_)},
               scope);
        break;
      case Statement::kScope: {
        Scope inner{&scope};
        return Enter(statement.body, inner, out);
      }
      case Statement::kBreak:
        return Flow::kBreak;
      case Statement::kContinue:
        return Flow::kContinue;
    }
    return Flow::kOnward;
  }

  Flow SetBlock(const Statement& statement, Scope& scope) {
    Scope inner{&scope};
    Builder<Text> text(sandbox_);
    const Flow flow = Enter(statement.body, inner, *text);
    if (flow == Flow::kOnward) Assign(statement, text.Finish(Value::kString), scope);
    return flow;
  }

  // Returns the value, which is a tuple if the target unpacks it.
  Value Assign(const Statement& statement, Value value, Scope& scope) {
    const Target& target = statement.target;
    Sandbox& sandbox = At(statement.line);
    if (target.attribute.is_string()) {
      const Value owner = Find(target.names[0], scope);
      if (!owner.is(Value::kNamespace)) return FailType(owner, "a namespace to assign to", sandbox);
      owner.object<Dict>().Set(target.attribute, value);
      return value;
    }
    if (!target.unpacks) return scope.variables[target.names[0].text()] = std::move(value);
    Value tuple = Iterate(value, sandbox).As(Value::kTuple);
    if (tuple.items().size() != target.names.size()) {
      sandbox.Fail("expected %d values to unpack, got %d", target.names.size(),
                   tuple.items().size());
    }
    for (size_t i = 0; i < target.names.size() && sandbox.Step(); ++i) {
      scope.variables[target.names[i].text()] = tuple.items()[i];
    }
    return tuple;
  }

  Flow For(const Statement& statement, Scope& scope, Text& out) {
    Loop::Filter filter;
    if (statement.filter) {
      filter = [&](const Value& item) -> std::optional<Value> {
        Scope inner{&scope};
        Value assigned = Assign(statement, item, inner);
        if (!Evaluate(*statement.filter, inner).IsTrue()) return std::nullopt;
        return assigned;
      };
    }
    const Value source = Evaluate(statement.expression, scope);
    const auto loop =
        std::make_shared<Loop>(Iterate(source, At(statement.line)), std::move(filter), sandbox_);
    // In Jinja2, `else` runs unless a pass has reached the end of the body.
    bool completed_one = false;
    Scope inner{&scope};
    while (std::optional<Value> item = loop->Advance()) {
      inner.variables.clear();
      inner.variables.emplace("loop", Value(Value::kLoop, loop));
      Assign(statement, *std::move(item), inner);
      const Flow flow = Enter(statement.body, inner, out);
      if (flow == Flow::kBreak) break;
      completed_one |= flow == Flow::kOnward;
    }
    inner.variables.clear();
    return completed_one ? Flow::kOnward : Enter(statement.otherwise, inner, out);
  }

  Value Find(const Value& name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
      const auto found = scope->variables.find(name.text());
      if (found != scope->variables.end()) return found->second;
      sandbox_.Step();
    }
    if (const Value* given = variables_.Find(name)) return *given;
    return name.As(FindBuiltin(Globals(), name.text()) != nullptr ? Value::kFunction
                                                                  : Value::kUndefined);
  }

  Value Evaluate(const Expression& expression, const Scope& scope) {
    const Descent descent = Descend();
    if (!sandbox_.Step()) return {};
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case Expression::kLiteral:
        return expression.value;
      case Expression::kVariable:
        return Find(expression.value, scope);
      case Expression::kList:
      case Expression::kTuple:
        return Sequence(expression, scope);
      case Expression::kDict:
        return Mapping(expression, scope);
      case Expression::kAttribute: {
        const Value subject = Evaluate(operands[0], scope);
        return GetAttribute(subject, expression.value, At(expression.line));
      }
      case Expression::kItem:
      case Expression::kArithmetic: {
        const Value left = Evaluate(operands[0], scope), right = Evaluate(operands[1], scope);
        const auto operation =
            expression.kind == Expression::kItem ? GetItem : expression.arithmetic;
        return operation(left, right, At(expression.line));
      }
      case Expression::kSlice:
        return Slice(expression, scope);
      case Expression::kCall:
        return CallValue(expression, scope);
      case Expression::kBuiltin: {
        const Value subject = Evaluate(operands[0], scope);
        Arguments arguments = ArgumentsOf(expression, scope);
        return expression.builtin->Invoke(subject, std::move(arguments), At(expression.line));
      }
      case Expression::kKeyword:
      case Expression::kKeywords:
      case Expression::kComparison:
        return Evaluate(operands[0], scope);
      case Expression::kConcat:
        return Concatenate(expression, scope);
      case Expression::kCompare:
        return Compare(expression, scope);
      case Expression::kNot:
        return Value::Bool(!Evaluate(operands[0], scope).IsTrue());
      case Expression::kAnd:
      case Expression::kOr:
        return ShortCircuit(expression, scope);
      case Expression::kConditional:
        return Evaluate(operands[Evaluate(operands[1], scope).IsTrue() ? 0 : 2], scope);
    }
    return {};
  }

  Value Sequence(const Expression& expression, const Scope& scope) {
    Builder<List> list(sandbox_);
    for (const Expression& item : expression.operands) list->Add(Evaluate(item, scope));
    return list.Finish(expression.kind == Expression::kList ? Value::kList : Value::kTuple);
  }

  Value Mapping(const Expression& expression, const Scope& scope) {
    Builder<Dict> dict(sandbox_);
    for (size_t i = 0; i < expression.operands.size(); i += 2) {
      const Value key = Evaluate(expression.operands[i], scope);
      dict->Set(key, Evaluate(expression.operands[i + 1], scope));
    }
    return dict.Finish(Value::kDict);
  }

  Value Slice(const Expression& expression, const Scope& scope) {
    const Value subject = Evaluate(expression.operands[0], scope);
    const std::vector<Value> bounds = ArgumentsOf(expression, scope).positional;
    return GetSlice(subject, bounds[0], bounds[1], bounds[2], At(expression.line));
  }

  Value Concatenate(const Expression& expression, const Scope& scope) {
    Builder<Text> text(sandbox_);
    for (const Expression& operand : expression.operands) {
      const Value piece = Evaluate(operand, scope);
      AppendStr(piece, *text, At(expression.line));
    }
    return text.Finish(Value::kString);
  }

  Value Compare(const Expression& chain, const Scope& scope) {
    Value left = Evaluate(chain.operands[0], scope);
    for (const Expression& comparison : std::span(chain.operands).subspan(1)) {
      Value right = Evaluate(comparison, scope);
      const bool holds = comparison.builtin->Invoke(left, {{right}}, At(chain.line)).IsTrue();
      if (holds == comparison.value.IsTrue()) return Value::Bool(false);
      left = std::move(right);
    }
    return Value::Bool(true);
  }

  Value ShortCircuit(const Expression& expression, const Scope& scope) {
    Value value;
    for (const Expression& operand : expression.operands) {
      value = Evaluate(operand, scope);
      if (value.IsTrue() == (expression.kind == Expression::kOr)) break;
    }
    return value;
  }

  // All operands but the first.
  Arguments ArgumentsOf(const Expression& call, const Scope& scope) {
    Arguments arguments;
    for (const Expression& operand : std::span(call.operands).subspan(1)) {
      Value value = Evaluate(operand, scope);
      if (operand.kind == Expression::kKeyword) {
        arguments.named.emplace_back(operand.value, std::move(value));
      } else if (operand.kind == Expression::kKeywords) {
        Unpack(value, arguments);
      } else {
        arguments.positional.push_back(std::move(value));
      }
    }
    return arguments;
  }

  void Unpack(const Value& dict, Arguments& arguments) {
    if (!dict.is(Value::kDict)) FailType(dict, "a dict after **", sandbox_);
    for (const auto& [name, value] : arguments.named) {
      if (sandbox_.ok() && dict.object<Dict>().Find(name) != nullptr) {
        sandbox_.Fail("the argument %s is given twice", Quoted(name.text()));
      }
    }
    if (dict.entries().size() > kMaxUnpackedArguments) {
      sandbox_.Fail("** gives more than the limit of %d arguments", kMaxUnpackedArguments);
    }
    for (const auto& [name, value] : dict.entries()) {
      if (!name.is_string()) FailType(name, "a string as an argument's name", sandbox_);
      if (!sandbox_.Step()) return;
      arguments.named.emplace_back(name, value);
    }
  }

  Value CallValue(const Expression& call, const Scope& scope) {
    const Expression& callee = call.operands[0];
    const bool on_subject = callee.kind == Expression::kAttribute;
    const Value subject = Evaluate(on_subject ? callee.operands[0] : callee, scope);
    const Value function =
        on_subject ? GetAttribute(subject, callee.value, At(call.line)) : subject;
    Arguments arguments = ArgumentsOf(call, scope);
    Sandbox& sandbox = At(call.line);
    if (function.is(Value::kMacro)) return CallMacro(function.object<Macro>(), arguments);
    if (function.is(Value::kFunction)) {
      return FindBuiltin(Globals(), function.name())
          ->Invoke(function, std::move(arguments), sandbox);
    }
    if (function.is(Value::kMethod)) {
      if (on_subject) return CallMethod(subject, function.name(), std::move(arguments), sandbox);
      sandbox.Refuse("calling the method `%s` without a dot", function.name());
    }
    if (on_subject && function.is(Value::kUndefined)) {
      sandbox.Fail("a %s has no method `%s` that a template may call", subject.type_name(),
                   callee.value.text());
    }
    return FailType(function, "a macro or a function to call", sandbox);
  }

  Value CallMacro(const Macro& macro, const Arguments& arguments) {
    const Descent descent(macro_depth_, kMaxMacroDepth, "macro calls", sandbox_);
    const std::vector<MacroParameter>& parameters = macro.definition.parameters;
    const std::string_view name = macro.definition.target.names[0].text();
    if (arguments.positional.size() > parameters.size()) {
      sandbox_.Fail("the macro `%s` takes %d arguments, and got %d", name, parameters.size(),
                    arguments.positional.size());
    }
    if (!sandbox_.Step(parameters.size() * (1 + arguments.named.size()))) return {};
    Scope scope{&macro.scope};
    std::vector<const MacroParameter*> lacking;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const bool given = i < arguments.positional.size();
      scope.variables[parameters[i].name.text()] =
          given ? arguments.positional[i] : Value::Undefined(parameters[i].name);
      if (!given) lacking.push_back(&parameters[i]);
    }
    for (const auto& argument : arguments.named) {
      const std::string_view key = argument.first.text();
      if (std::erase_if(lacking, [&](const auto* own) { return own->name.text() == key; }) == 0) {
        sandbox_.Fail("the macro `%s` takes no further argument %s", name, Quoted(key));
        return {};
      }
      scope.variables.find(key)->second = argument.second;
    }
    for (const MacroParameter* parameter : lacking) {
      if (!parameter->otherwise) continue;
      Value value = Evaluate(*parameter->otherwise, scope);
      scope.variables[parameter->name.text()] = std::move(value);
    }
    Builder<Text> text(sandbox_);
    Enter(macro.definition.body, scope, *text);
    return text.Finish(Value::kString);
  }

  static constexpr size_t kMaxUnpackedArguments = 1000;

  const Dict& variables_;
  Sandbox& sandbox_;
  int depth_ = 0;
  int macro_depth_ = 0;
};

}  // namespace

void RenderBody(const Body& root, const Dict& variables, Text& out, Sandbox& sandbox) {
  Scope scope;
  Evaluator(variables, sandbox).Enter(root, scope, out);
}

}  // namespace lockstep::jinja
