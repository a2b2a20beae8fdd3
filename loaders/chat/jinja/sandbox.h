// The limits of one rendering, and its first error.
//
// A function that takes a Sandbox reports a failure to it and returns an empty value. Every value
// is safe to pass on, and every loop ends once the sandbox has failed, so only the caller of the
// whole rendering needs to look at the status.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace lockstep::jinja {

struct Limits {
  // A step is one expression, statement or item, or about as much work on the bytes of a text.
  int64_t steps = 100'000'000;
  int64_t memory_bytes = int64_t{256} << 20;  // of all the values that are alive at once
  int64_t text_bytes = int64_t{16} << 20;     // of the output, and of any other string
};

// These bound the stack.
inline constexpr int kMaxSyntaxDepth = 200;  // of blocks and expressions within each other
inline constexpr int kMaxValueDepth = 100;   // of lists and dicts within each other
inline constexpr int kMaxMacroDepth = 100;
inline constexpr int kMaxEvaluationDepth = 1000;  // of blocks and expressions, through all macros

// The wording of an error, which the parser shares.
absl::Status ErrorAt(int line, std::string_view message);
std::string Unsupported(std::string_view what);

// It must outlive every value that was made in it.
class Sandbox {
 public:
  explicit Sandbox(const Limits& limits) : limits_(limits) {}
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;

  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }

  // The line of the template that an error names. 0 names none.
  void set_line(int line) { line_ = line; }

  // For what Jinja2 fails at too.
  template <typename... Args>
  void Fail(const absl::FormatSpec<Args...>& format, const Args&... args) {
    if (ok()) Record(absl::StrFormat(format, args...));
  }
  // For what Jinja2 can do, and this library cannot.
  template <typename... Args>
  void Refuse(const absl::FormatSpec<Args...>& what, const Args&... args) {
    if (ok()) Record(Unsupported(absl::StrFormat(what, args...)));
  }

  // Each of these returns ok().
  bool Step(size_t count = 1) {
    steps_ += static_cast<int64_t>(count);
    if (steps_ > limits_.steps) FailSteps();
    return ok();
  }
  bool StepToCopy(size_t bytes) { return Step(1 + bytes / 128); }
  bool StepToScan(size_t bytes) { return Step(1 + bytes / 8); }
  bool Allocate(size_t bytes);
  bool CheckTextSize(size_t bytes);

  void Release(size_t bytes) { memory_ -= static_cast<int64_t>(bytes); }

 private:
  void Record(std::string_view message);
  void FailSteps();

  const Limits limits_;
  int64_t steps_ = 0;
  int64_t memory_ = 0;
  int line_ = 0;
  absl::Status status_;
};

}  // namespace lockstep::jinja
