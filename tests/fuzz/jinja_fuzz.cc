// A template's variables as JSON, and after a NUL the template. Whatever they are, rendering ends
// within its limits, and gives the same valid text or the same readable error each time.

#include <nlohmann/json.hpp>

#include "base/check.h"
#include "loaders/chat/chat_json.h"
#include "loaders/chat/jinja/template.h"
#include "loaders/utf8.h"
#include "tests/fuzz/fuzz_input.h"

namespace lockstep::fuzz {
namespace {

bool Run(const Input& input) {
  constexpr jinja::Limits kLimits = {
      .steps = 20'000, .memory_bytes = 1 << 20, .text_bytes = 1 << 16};
  const absl::StatusOr<nlohmann::ordered_json> json = ParseChatJson(input.json);
  if (!Accepted(json.status()) || !json->is_object()) return false;
  const absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(input.rest);
  if (!Accepted(parsed.status())) return true;
  jinja::Template::Variables variables;
  for (auto entry = json->begin(); entry != json->end(); ++entry) variables[entry.key()] = &*entry;
  const absl::StatusOr<std::string> text = parsed->Render(variables, kLimits);
  if (Accepted(text.status())) {
    LS_CHECK(ValidUtf8Length(*text) == text->size() && std::ssize(*text) <= kLimits.text_bytes);
  }
  const bool reads_clock = input.rest.find("strftime_now") != std::string_view::npos;
  LS_CHECK(reads_clock || parsed->Render(variables, kLimits) == text);
  return true;
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return lockstep::fuzz::Run({data, size}) ? 0 : lockstep::fuzz::kLeaveOutOfCorpus;
}
