#pragma once

#include <cstdio>
#include <cstdlib>

// Aborts on a broken invariant, in every build type. Anything that a user can cause is an
// absl::Status instead.
#define LS_CHECK(condition) \
  ((condition) ? void() : ::lockstep::internal::CheckFailed(#condition, __FILE_NAME__, __LINE__))

namespace lockstep::internal {

[[noreturn]] inline void CheckFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: broken invariant: %s\n", file, line, condition);
  std::abort();
}

}  // namespace lockstep::internal
