#include "server/http/input.h"

#include <charconv>
#include <nlohmann/json.hpp>

namespace lockstep::http {
namespace {

// The text is valid, and every item is followed by its container's bracket, so none of these needs
// to look out for the end.
bool SeparatesItems(char byte) { return byte == ',' || byte == ':' || (byte > 0 && byte <= ' '); }
bool ClosesContainer(char byte) { return byte == ']' || byte == '}'; }

const char* PastString(const char* at) {
  for (++at; *at != '"'; ++at) {
    if (*at == '\\') ++at;
  }
  return at + 1;
}

const char* PastValue(const char* at) {
  if (*at == '"') return PastString(at);
  if (*at != '[' && *at != '{') {
    while (!SeparatesItems(*at) && !ClosesContainer(*at)) ++at;
    return at;
  }
  int depth = 0;
  do {
    if (*at == '[' || *at == '{') ++depth;
    if (ClosesContainer(*at)) --depth;
    at = *at == '"' ? PastString(at) : at + 1;
  } while (depth > 0);
  return at;
}

template <typename T>
bool ReadsWhole(std::string_view text, T& value) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end();
}

}  // namespace

std::variant<int64_t, uint64_t, double> Input::number() const {
  if (int64_t value = 0; ReadsWhole(text_, value)) return value;
  if (uint64_t value = 0; ReadsWhole(text_, value)) return value;
  double value = 0;
  return ReadsWhole(text_, value) ? value : 0.0;  // It can fail only by underflow.
}

std::string Input::string() const {
  if (text_.find('\\') == std::string_view::npos) {
    return std::string(text_.substr(1, text_.size() - 2));
  }
  return std::move(nlohmann::json::parse(text_).get_ref<std::string&>());
}

Input::Iterator Input::begin() const {
  return is_array() || is_object() ? Iterator(text_.data() + 1) : end();
}

Input::Iterator Input::end() const { return {}; }

size_t Input::size() const { return std::distance(begin(), end()); }

Input Input::operator[](std::string_view key) const {
  Input found;
  for (Iterator item = is_object() ? begin() : end(); item != end(); ++item) {
    const bool matches = (*item).string() == key;
    ++item;
    if (matches) found = *item;
  }
  return found;
}

Input::Iterator& Input::Iterator::operator++() {
  item_ = item_end_;
  while (SeparatesItems(*item_)) ++item_;
  if (ClosesContainer(*item_)) return *this = {};
  item_end_ = PastValue(item_);
  return *this;
}

}  // namespace lockstep::http
