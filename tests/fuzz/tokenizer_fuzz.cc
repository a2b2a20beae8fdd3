// tokenizer.json, and then bytes that serve as a text to encode and as ids to decode.

#include <algorithm>
#include <vector>

#include "base/check.h"
#include "loaders/tokenizer/tokenizer.h"
#include "loaders/utf8.h"
#include "tests/fuzz/fuzz_input.h"

namespace lockstep::fuzz {
namespace {

void Decode(const Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  for (const bool skip_special_tokens : {false, true}) {
    const std::string text = tokenizer.Decode(ids, skip_special_tokens);
    LS_CHECK(ValidUtf8Length(text) == text.size());
  }
}

void Encode(const Tokenizer& tokenizer, std::string_view text) {
  const auto ids = tokenizer.Encode(text, /*add_special_tokens=*/false);
  if (!Accepted(ids.status())) return;
  for (const int32_t id : *ids) LS_CHECK(id >= 0 && id < tokenizer.size());
  Decode(tokenizer, *ids);
  const auto framed = tokenizer.Encode(text, /*add_special_tokens=*/true);
  LS_CHECK(framed.ok() && (ids->empty() || !std::ranges::search(*framed, *ids).empty()));
}

bool Run(const Input& input) {
  const auto tokenizer = Tokenizer::Load(Write("tokenizer.json", input.json));
  if (!Accepted(tokenizer.status())) return false;
  Encode(**tokenizer, input.rest);
  Encode(**tokenizer, input.json);  // It is valid UTF-8, and spells every added token.
  Decode(**tokenizer, {input.rest.begin(), input.rest.end()});
  return true;
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return lockstep::fuzz::Run({data, size}) ? 0 : lockstep::fuzz::kLeaveOutOfCorpus;
}
