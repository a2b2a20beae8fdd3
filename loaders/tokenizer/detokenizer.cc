#include "loaders/tokenizer/detokenizer.h"

#include <string_view>

#include "loaders/utf8.h"

namespace lockstep {

std::string Detokenizer::Push(int32_t id) {
  unfinished_ += tokenizer_->Bytes(id, skip_special_tokens_);
  std::string text;
  std::string_view rest = unfinished_;
  while (!rest.empty()) {
    const Utf8Unit unit = FirstUtf8Unit(rest);
    if (unit.kind == Utf8Unit::kUnfinished) break;
    text += unit.kind == Utf8Unit::kCharacter ? rest.substr(0, unit.size) : kReplacementCharacter;
    rest.remove_prefix(unit.size);
  }
  unfinished_.erase(0, unfinished_.size() - rest.size());
  return text;
}

std::string Detokenizer::Flush() {
  if (unfinished_.empty()) return "";
  unfinished_.clear();
  return std::string(kReplacementCharacter);
}

}  // namespace lockstep
