// The filters, tests, methods and global functions, each of which is a row in a table.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

struct Arguments {
  std::vector<Value> positional;
  std::vector<std::pair<Value, Value>> named;  // no name comes twice
};

// What a builtin is called with.
struct Call {
  const Value& subject;  // what is filtered or tested, or the method's object
  // Unless the builtin is variadic, there is one positional argument for each parameter.
  const Arguments& arguments;
  Sandbox& sandbox;

  const Value& operator[](size_t index) const { return arguments.positional[index]; }

  // These fail if the argument has another type.
  std::string_view String(size_t index) const;
  int64_t Integer(size_t index) const;
};

struct Builtin {
  struct Parameter {
    std::string_view name;  // empty if it cannot be given by name
    std::optional<Value> otherwise;
  };

  Value Invoke(const Value& subject, Arguments arguments, Sandbox& sandbox) const;

  std::string_view name;
  Value (*function)(const Call&);
  std::vector<Parameter> parameters;
  bool variadic = false;
};

// A table is never destroyed, since a thread may still render while the process exits.
using Builtins = std::vector<Builtin>;

const Builtins& ValueFilters();     // filters.cc
const Builtins& SequenceFilters();  // sequence_filters.cc
const Builtins& Tests();            // tests.cc
const Builtins& StringMethods();    // string_methods.cc
const Builtins& DictMethods();      // dict_methods.cc
const Builtins& Globals();          // globals.cc

// These give null for a name that the library lacks.
const Builtin* FindBuiltin(const Builtins& table, std::string_view name);
const Builtin* FindFilter(std::string_view name);

Value CallMethod(const Value& subject, std::string_view name, Arguments arguments,
                 Sandbox& sandbox);

}  // namespace lockstep::jinja
