#include "loaders/chat/jinja/sandbox.h"

#include "base/status.h"

namespace lockstep::jinja {

bool Sandbox::Allocate(size_t bytes) {
  memory_ += static_cast<int64_t>(bytes);
  if (memory_ > limits_.memory_bytes) {
    Fail("the values need more than the limit of %d bytes of memory", limits_.memory_bytes);
  }
  return ok();
}

bool Sandbox::CheckTextSize(size_t bytes) {
  if (bytes > static_cast<size_t>(limits_.text_bytes)) {
    Fail("a text is longer than the limit of %d bytes", limits_.text_bytes);
  }
  return ok();
}

void Sandbox::Record(std::string_view message) { status_ = ErrorAt(line_, message); }

void Sandbox::FailSteps() {
  Fail("rendering takes more than the limit of %d steps", limits_.steps);
}

absl::Status ErrorAt(int line, std::string_view message) {
  if (line == 0) return Invalid("%s", message);
  return Invalid("line %d: %s", line, message);
}

std::string Unsupported(std::string_view what) {
  return absl::StrFormat("%s is outside the supported subset of Jinja", what);
}

}  // namespace lockstep::jinja
