// The subset of Jinja that chat templates use, as transformers sets up Jinja2: sandboxed, with
// trim_blocks, lstrip_blocks, loop controls, the `generation` block, and its own `tojson`,
// `raise_exception` and `strftime_now`. docs/chat-templates.md lists the subset.
//
// A template gives Jinja2's text or an error, never another text. This is the library's interface.
#pragma once

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "loaders/chat/jinja/sandbox.h"

namespace lockstep::jinja {

struct Body;

// Immutable, cheap to copy, and safe to use from any thread. An error names the line.
class Template {
 public:
  // By name. A binary value stands for the integer whose digits it holds.
  using Variables = std::map<std::string_view, const nlohmann::ordered_json*>;

  static absl::StatusOr<Template> Parse(std::string_view source);

  // Variables are data: nothing in them is ever evaluated. The text is valid UTF-8.
  absl::StatusOr<std::string> Render(const Variables& variables, const Limits& limits = {}) const;

 private:
  std::shared_ptr<const Body> root_;
};

}  // namespace lockstep::jinja
