#include "loaders/tensor_problems.h"

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

// gRPC clients drop a status whose message takes their metadata past 8 KiB.
constexpr size_t kLongestMessage = 6000;

}  // namespace

void TensorProblems::Add(const std::string& name, const std::string& problem) {
  if (names_.insert(name).second) folded_.Add(name, problem);
}

absl::Status TensorProblems::status() const {
  if (names_.empty()) return absl::OkStatus();
  std::string message;
  int64_t unlisted = std::ssize(names_);
  for (const FoldedNames::Group& group : folded_.groups()) {
    const std::string entry = absl::StrCat(group.Name(), ": ", group.note);
    if (message.size() + entry.size() > kLongestMessage) continue;
    absl::StrAppend(&message, message.empty() ? "" : "; ", entry);
    unlisted -= group.count;
  }
  if (unlisted > 0) {
    absl::StrAppend(&message, "; and ", unlisted, " more, past what a message holds");
  }
  return absl::InvalidArgumentError(message);
}

}  // namespace lockstep
