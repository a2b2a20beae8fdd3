// Jinja's expressions. A filter or a test that the library lacks is refused here, by name.
#pragma once

#include "loaders/chat/jinja/syntax.h"
#include "loaders/chat/jinja/token_stream.h"

namespace lockstep::jinja {

Expression ParseExpression(TokenStream& tokens);

// An expression, or several that commas make a tuple. Without `conditional` it stops at an `if`.
Expression ParseExpressions(TokenStream& tokens, bool conditional);

}  // namespace lockstep::jinja
