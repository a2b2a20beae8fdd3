// The one scoping rule of Jinja2 that a chain of scopes does not give by itself.
//
// The template, each pass of a loop, a macro and a block have a scope, and `set` assigns in the
// innermost. A name that a scope has not set yet is looked up further out, and last among the
// rendering's variables. But Jinja2 resolves names when it compiles. If a scope's first mention of
// a name is an assignment outside any `if`, and no scope around it mentions the name, then the name
// starts undefined there, even for a macro or a loop that reads it before the assignment.
#pragma once

#include "absl/status/status.h"
#include "loaders/chat/jinja/syntax.h"

namespace lockstep::jinja {

// Fills `hidden` in each body that has a scope. Refuses a macro that takes further arguments
// through `varargs`, `kwargs` or `caller`.
absl::Status AnalyzeScopes(Body& root);

}  // namespace lockstep::jinja
