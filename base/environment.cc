#include "base/environment.h"

#include <unistd.h>

#include <algorithm>
#include <regex>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace lockstep {
namespace {

// These are looked for in a name with an underscore after it.
constexpr std::string_view kSecurityWords[] = {"KEY",    "TLS",      "_SSL",  "CERT",   "_CA_",
                                               "SECRET", "PASSWORD", "ADMIN", "_AUTH_", "TOKEN_"};

// Upper case, and without the separators, which are easy to misplace.
std::string Letters(const std::string& name) {
  std::string letters = absl::AsciiStrToUpper(name);
  std::erase_if(letters, [](char each) { return each == '_' || each == '-'; });
  return letters;
}

// Whether so many insertions, deletions, replacements and swaps of neighbours turn `a` into `b`.
bool WithinEdits(std::string_view a, std::string_view b, int edits) {
  const auto [rest_a, rest_b] = std::ranges::mismatch(a, b);
  a = {rest_a, a.end()};
  b = {rest_b, b.end()};
  if (a.empty() || b.empty()) return std::ssize(a) + std::ssize(b) <= edits;
  if (edits-- == 0) return false;
  const bool swapped = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return WithinEdits(a.substr(1), b, edits) || WithinEdits(a, b.substr(1), edits) ||
         WithinEdits(a.substr(1), b.substr(1), edits) ||
         (swapped && WithinEdits(a.substr(2), b.substr(2), edits));
}

// The known name that `name` is a slip for, or nothing. Short names are allowed one edit alone,
// since LOCKSTEP_HOME is no slip for LOCKSTEP_HOST.
std::string Intended(const std::string& name, const std::set<std::string>& known) {
  constexpr size_t kLongName = 16;
  const std::string given = Letters(name);
  for (const int edits : {0, 1, 2}) {
    for (const std::string& candidate : known) {
      const std::string letters = Letters(candidate);
      if (edits == 2 && letters.size() < kLongName) continue;
      if (WithinEdits(given, letters, edits)) return candidate;
    }
  }
  return "";
}

}  // namespace

bool IsServiceLink(std::string_view name, std::string_view value) {
  static const std::regex kOnlyLinks("_SERVICE_(HOST$|PORT($|_))|_PORT_[0-9]+_(TCP|UDP|SCTP)($|_)");
  const bool url =
      value.starts_with("tcp://") || value.starts_with("udp://") || value.starts_with("sctp://");
  return (url && name.ends_with("_PORT")) ||
         std::regex_search(name.begin(), name.end(), kOnlyLinks);
}

absl::StatusOr<std::vector<std::string>> CheckVariables(
    const std::set<std::string>& known, std::span<const std::string_view> grave_words) {
  std::vector<std::string> unknown;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    const auto& [name, value] = variable;
    if (known.contains(name) || absl::StripAsciiWhitespace(value).empty()) continue;
    if (IsServiceLink(name, value)) continue;

    const std::string words = absl::AsciiStrToUpper(name) + "_";
    const bool ours = words.starts_with("LOCKSTEP");
    const auto is_said = [&](std::string_view word) {
      return words.find(word) != std::string::npos;
    };
    const std::string fault = "the variable " + Quoted(name) + " is not one of ours";
    if (ours && known.contains(words + "FILE")) {
      return Invalid("%s; set %sFILE to the path of a file that holds it", fault, words);
    }
    if (const std::string intended = Intended(name, known); !intended.empty()) {
      return Invalid("%s; rename it to %s, or unset it", fault, intended);
    }
    if (!ours) continue;
    if (std::ranges::any_of(kSecurityWords, is_said) || std::ranges::any_of(grave_words, is_said)) {
      return Invalid("%s, and would do nothing; correct it (see --help), or unset it", fault);
    }
    unknown.push_back(name);
  }
  return unknown;
}

}  // namespace lockstep
