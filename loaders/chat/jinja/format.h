// Values as text: Python's str and repr, and MarkupSafe's escape.
#pragma once

#include <string>

#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

void AppendStr(const Value& value, Text& out, Sandbox& sandbox);

// Markup stays markup.
Value Str(const Value& value, Sandbox& sandbox);

// Markup, in which what was not markup already has its HTML characters replaced.
Value Escape(const Value& value, Sandbox& sandbox);

// The repr of a kInt, a kBigInt or a kFloat, which is its JSON too.
std::string FormatNumber(const Value& number);

}  // namespace lockstep::jinja
