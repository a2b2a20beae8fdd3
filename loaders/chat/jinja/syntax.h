// A parsed template. It never changes, so any number of threads may render it.
#pragma once

#include <optional>
#include <vector>

#include "loaders/chat/jinja/builtin.h"
#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

struct Expression {
  enum Kind {
    kLiteral,     // `value`
    kVariable,    // `value` is its name
    kList,        // the operands are its items
    kTuple,       // the same
    kDict,        // key, value, key, value, ...
    kAttribute,   // operands[0].value
    kItem,        // operands[0][operands[1]]
    kSlice,       // operands[0][operands[1]:operands[2]:operands[3]]
    kCall,        // operands[0] is called with the others
    kBuiltin,     // a filter or a test of operands[0], with the others as its arguments
    kKeyword,     // the argument `value`=operands[0]
    kKeywords,    // the argument **operands[0]
    kArithmetic,  // `arithmetic` of two operands
    kConcat,      // operands[0] ~ operands[1] ~ ...
    kCompare,     // operands[0], and then a kComparison for each operator in the chain
    kComparison,  // the test `builtin` with operands[0] as its argument, negated if `value` is true
    kNot,         // these three are as in Python
    kAnd,
    kOr,
    kConditional,  // operands[0] if operands[1] else operands[2]
  };

  Kind kind = kLiteral;
  int line = 0;
  Value value;
  std::vector<Expression> operands;
  const Builtin* builtin = nullptr;
  Value (*arithmetic)(const Value&, const Value&, Sandbox&) = nullptr;
  int height = 1;  // of the tree
};

struct Statement;

struct Body {
  std::vector<Statement> statements;
  // If the body has a scope of its own, these names start undefined in it. See scopes.h.
  std::vector<Value> hidden;
};

// What `set` or `for` assigns to.
struct Target {
  std::vector<Value> names;
  bool unpacks = false;  // false: there is one name
  Value attribute;       // if this is a string, the name is that of a namespace
};

struct Branch {
  Expression condition;
  Body body;
};

struct MacroParameter {
  Value name;
  std::optional<Expression> otherwise;
};

struct Statement {
  enum Kind {
    kPrint,     // `expression`
    kIf,        // `branches`, and else `otherwise`
    kFor,       // for `target` in `expression` if `filter`: `body`, and else `otherwise`
    kSet,       // `target` = `expression`
    kSetBlock,  // `target` = the text of `body`
    kMacro,     // `target`(`parameters`): `body`
    kScope,     // `body`, which transformers' `generation` block wraps
    kBreak,
    kContinue,
  };

  Kind kind = kPrint;
  int line = 0;
  Expression expression;
  Target target;
  Body body;
  Body otherwise;
  std::optional<Expression> filter;
  std::vector<Branch> branches;
  std::vector<MacroParameter> parameters;
};

}  // namespace lockstep::jinja
