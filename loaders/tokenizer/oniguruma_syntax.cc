#include "loaders/tokenizer/oniguruma_syntax.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "loaders/utf8.h"

namespace lockstep {
namespace {

// The members of Oniguruma's \s. PCRE2's also has U+180E.
constexpr char kWhiteSpace[] = R"(\t-\r\x{85}\p{Z})";

class Translator {
 public:
  explicit Translator(std::string_view pattern) : rest_(pattern) {}

  absl::StatusOr<std::string> Translate() && {
    while (!rest_.empty()) {
      LS_RETURN_IF_ERROR(rest_[0] == '\\' ? Escape() : in_class_ ? InClass() : OutsideClass());
    }
    return std::move(out_);
  }

 private:
  // Both consume `length` bytes.
  absl::Status Replace(size_t length, std::string_view text) {
    out_ += text;
    rest_.remove_prefix(std::min(length, rest_.size()));
    return absl::OkStatus();
  }
  absl::Status Copy(size_t length) { return Replace(length, rest_.substr(0, length)); }

  absl::Status Refuse(size_t length) const {
    const std::string_view construct = rest_.substr(0, length);
    return Invalid("%s is not supported", Quoted(construct.substr(0, ValidUtf8Length(construct))));
  }

  // The length up to and including the next '}', or 0 if there is none.
  size_t ThroughBrace() const { return rest_.find('}') + 1; }

  absl::Status Escape() {
    const char letter = rest_.size() > 1 ? rest_[1] : '\0';
    const bool braced = rest_.size() > 2 && rest_[2] == '{' && ThroughBrace() > 0;
    switch (letter) {
      case 's':
        return Replace(2, in_class_ ? kWhiteSpace : absl::StrCat("[", kWhiteSpace, "]"));
      case 'S':
        return in_class_ ? Refuse(2) : Replace(2, absl::StrCat("[^", kWhiteSpace, "]"));
      case 'p':
      case 'P':
        return braced ? Property() : Refuse(2);
      case 'u':
        return Replace(6, absl::StrFormat("\\x{%s}", rest_.substr(2, 4)));
      case 'x':
        // Oniguruma reads \x80 and above as bytes, not as code points.
        if (braced) return Copy(ThroughBrace());
        return rest_.size() > 2 && rest_[2] < '8' ? Copy(2) : Refuse(4);
      case 'v':
        return Replace(2, "\\x{0B}");
      case 'd':
      case 'D':
      case 'f':
      case 'n':
      case 'r':
      case 't':
        return Copy(2);
      default:
        return absl::ascii_isalnum(letter) ? Refuse(2) : Copy(2);
    }
  }

  // A general category, or else a script. PCRE2 would take a bare script name to mean the script's
  // extensions, and refuses other names in the form given here.
  absl::Status Property() {
    const size_t length = ThroughBrace();
    const std::string_view name = rest_.substr(3, length - 4);
    if (name.size() <= 2 && name != "Yi") return Copy(length);
    return Replace(length, absl::StrFormat("%ssc:%s}", rest_.substr(0, 3), name));
  }

  absl::Status InClass() {
    // Oniguruma nests and intersects classes; PCRE2 would take the characters literally.
    if (rest_.starts_with('[') || rest_.starts_with("&&")) return Refuse(2);
    in_class_ = rest_[0] != ']';
    return Copy(1);
  }

  absl::Status OutsideClass() {
    if (rest_.starts_with('[')) {
      in_class_ = true;
      size_t length = rest_.starts_with("[^") ? 2 : 1;
      if (rest_.substr(length).starts_with(']')) ++length;  // a member, in first place
      return Copy(length);
    }
    if (rest_.starts_with("(?") || rest_.starts_with("(*")) {
      for (const std::string_view group : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
        if (rest_.starts_with(group)) return Copy(group.size());
      }
      return Refuse(4);
    }
    if (rest_.starts_with('{')) {
      // The two libraries read {,n}, {n,m}+ and {n}? differently.
      const size_t length = ThroughBrace();
      const std::string_view count = rest_.substr(0, length);
      const std::string_view after = rest_.substr(length);
      if (count.starts_with("{,") || after.starts_with('+') ||
          (after.starts_with('?') && count.find(',') == std::string_view::npos)) {
        return Refuse(length + 1);
      }
    }
    return Copy(1);
  }

  std::string_view rest_;
  std::string out_;
  bool in_class_ = false;
};

}  // namespace

absl::StatusOr<std::string> OnigurumaToPcre2(std::string_view pattern) {
  return Translator(pattern).Translate();
}

}  // namespace lockstep
