// Python's arithmetic operators, on numbers, strings and lists.
#pragma once

#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

Value Add(const Value& left, const Value& right, Sandbox& sandbox);
Value Subtract(const Value& left, const Value& right, Sandbox& sandbox);
Value Multiply(const Value& left, const Value& right, Sandbox& sandbox);
Value Divide(const Value& left, const Value& right, Sandbox& sandbox);
Value FloorDivide(const Value& left, const Value& right, Sandbox& sandbox);
Value Modulo(const Value& left, const Value& right, Sandbox& sandbox);

// Unary minus or plus, for a `sign` of -1 or 1.
Value ApplySign(const Value& sign, const Value& number, Sandbox& sandbox);

}  // namespace lockstep::jinja
