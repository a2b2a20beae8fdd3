#include "loaders/chat/jinja/template.h"

#include <utility>

#include "base/status.h"
#include "loaders/chat/jinja/evaluator.h"
#include "loaders/chat/jinja/json.h"
#include "loaders/chat/jinja/parser.h"

namespace lockstep::jinja {

absl::StatusOr<Template> Template::Parse(std::string_view source) {
  LS_ASSIGN_OR_RETURN(Body root, ParseTemplate(source));
  Template parsed;
  parsed.root_ = std::make_shared<const Body>(std::move(root));
  return parsed;
}

absl::StatusOr<std::string> Template::Render(const Variables& variables,
                                             const Limits& limits) const {
  Sandbox sandbox(limits);
  Dict values(sandbox);
  for (const auto& [name, json] : variables) {
    values.Set(Value::String(name, sandbox), FromJson(*json, sandbox));
    if (!sandbox.ok()) return WithContext(sandbox.status(), Quoted(name));
  }
  Text out(sandbox);
  RenderBody(*root_, values, out, sandbox);
  LS_RETURN_IF_ERROR(sandbox.status());
  return out.bytes();
}

}  // namespace lockstep::jinja
