// `value.name`, `value[key]` and `value[start:stop:step]`, as Jinja2's sandbox resolves them.
#pragma once

#include "loaders/chat/jinja/value.h"

namespace lockstep::jinja {

// Python's attributes come first, and then the items. So `schema.items` is a dict's method even if
// the dict has that key.
Value GetAttribute(const Value& value, const Value& name, Sandbox& sandbox);

// The items come first, and then Python's attributes.
Value GetItem(const Value& value, const Value& key, Sandbox& sandbox);

// A bound that was left out is None.
Value GetSlice(const Value& value, const Value& start, const Value& stop, const Value& step,
               Sandbox& sandbox);

}  // namespace lockstep::jinja
