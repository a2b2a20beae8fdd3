// Python's comparisons.
#pragma once

#include <compare>

#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

bool Equal(const Value& left, const Value& right, Sandbox& sandbox);

// Fails for values that have no order, such as a string and a number.
std::partial_ordering Order(const Value& left, const Value& right, Sandbox& sandbox);

// `item in container`
bool Contains(const Value& container, const Value& item, Sandbox& sandbox);

}  // namespace lockstep::jinja
