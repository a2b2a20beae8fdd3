// The daemon's flags about chat templates.
#pragma once

#include <string>

namespace lockstep {

struct ChatOptions {
  std::string template_file;   // replaces the model's templates, unless it is empty
  std::string default_kwargs;  // a JSON object, or empty
  bool trust_requests = false;
};

}  // namespace lockstep
