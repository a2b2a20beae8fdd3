// Runs a parsed template.
#pragma once

#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/syntax.h"

namespace lockstep::jinja {

void RenderBody(const Body& root, const Dict& variables, Text& out, Sandbox& sandbox);

}  // namespace lockstep::jinja
