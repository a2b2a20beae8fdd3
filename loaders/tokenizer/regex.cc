#include "loaders/tokenizer/regex.h"

#define ONIG_ESCAPE_REGEX_T_COLLISION
#include <oniguruma.h>

#include <string>

#include "absl/strings/match.h"
#include "base/check.h"
#include "base/mutex.h"
#include "base/status.h"

namespace lockstep {
namespace {

// Giving back one character of a run counts as a retry, so a fixed limit would either refuse long
// runs or let a pattern that backtracks without end run for seconds.
constexpr size_t kRetries = 10'000'000, kRetriesPerByte = 64;
// A repeat takes an entry of the match stack for each character, and an entry is 32 bytes.
constexpr unsigned kUsualStackEntries = 1 << 18, kMostStackEntries = 1 << 25;

const OnigUChar* Units(std::string_view text) {
  return reinterpret_cast<const OnigUChar*>(text.data());
}

std::string ErrorText(int error, OnigErrorInfo info = {}) {
  OnigUChar text[ONIG_MAX_ERROR_MESSAGE_LEN] = {};
  onig_error_code_to_str(text, error, &info);
  return absl::CHexEscape(reinterpret_cast<const char*>(text));  // It may quote the pattern.
}

// An equal pattern whose repeats take a sixteenth of the stack: X* becomes (?:X sixteen times)* and
// then X{0,15}, which tries the same lengths in the same order. X is a class or a property. A
// pattern with nested classes, comments or options other than (?i: is left as it is.
std::string Unrolled(std::string_view pattern) {
  std::string out;
  for (size_t at = 0, end = 0; at < pattern.size(); at = end) {
    const std::string_view rest = pattern.substr(at);
    end = at + (rest[0] == '\\' ? 2 : 1);
    bool is_class = rest.starts_with("\\s") || rest.starts_with("\\S");
    if (rest.starts_with("\\p{") || rest[0] == '[') {
      is_class = true;
      for (const char last = rest[0] == '[' ? ']' : '}';
           end < pattern.size() && pattern[end] != last; ++end) {
        if (pattern[end] == '[') return std::string(pattern);
        if (pattern[end] == '\\') ++end;
      }
      ++end;
    }
    if (end > pattern.size()) return std::string(pattern);
    const std::string_view atom = pattern.substr(at, end - at);
    const bool has_options = rest.size() > 2 && rest.starts_with("(?") &&
                             !rest.starts_with("(?i:") && !absl::StrContains(":!=<>", rest[2]);
    if (has_options || atom == "[]" || atom == "[^]") return std::string(pattern);
    const std::string_view next = pattern.substr(end, 2);
    const bool greedy = (next.starts_with('+') || next.starts_with('*')) &&
                        (next.size() == 1 || !absl::StrContains("?+*{", next[1]));
    if (!is_class || !greedy) {
      out += atom;
      continue;
    }
    if (pattern[end++] == '+') out += atom;
    out += "(?:";
    for (int i = 0; i < 16; ++i) out += atom;
    out.append(")*").append(atom).append("{0,15}");
  }
  return out;
}

// What a thread reuses from one search to the next.
struct Searcher {
  Searcher() { LS_CHECK(limits != nullptr && region != nullptr); }
  ~Searcher() {
    onig_free_match_param(limits);
    onig_region_free(region, /*free_self=*/1);
  }

  int Search(OnigRegex program, std::string_view text, size_t from, unsigned stack_entries) {
    const size_t retries = kRetries + kRetriesPerByte * (text.size() - from);
    onig_set_retry_limit_in_match_of_match_param(limits, retries);
    onig_set_retry_limit_in_search_of_match_param(limits, retries);
    onig_set_match_stack_limit_size_of_match_param(limits, stack_entries);
    const OnigUChar* end = Units(text) + text.size();
    return onig_search_with_param(program, Units(text), end, Units(text) + from, end, region,
                                  ONIG_OPTION_NONE, limits);
  }

  OnigMatchParam* const limits = onig_new_match_param();
  OnigRegion* const region = onig_region_new();
};

}  // namespace

absl::StatusOr<std::unique_ptr<Regex>> Regex::Compile(std::string_view pattern) {
  return Build(pattern, Syntax::kOniguruma);
}

absl::StatusOr<std::unique_ptr<Regex>> Regex::Perl(std::string_view pattern) {
  return Build(pattern, Syntax::kPython);
}

absl::StatusOr<std::unique_ptr<Regex>> Regex::Literal(std::string_view text) {
  return Build(text, Syntax::kLiteral);
}

absl::StatusOr<std::unique_ptr<Regex>> Regex::Build(std::string_view pattern, Syntax syntax) {
  static Mutex compiling;  // Oniguruma fills its global tables on first use.
  const MutexLock lock(compiling);
  OnigEncoding encoding = ONIG_ENCODING_UTF8;
  LS_CHECK(onig_initialize(&encoding, 1) == ONIG_NORMAL);
  OnigSyntaxType* const syntaxes[] = {ONIG_SYNTAX_ONIGURUMA, ONIG_SYNTAX_PYTHON, ONIG_SYNTAX_ASIS};
  std::unique_ptr<Regex> regex(new Regex);
  OnigErrorInfo info = {};
  const auto compile = [&](std::string_view text, OnigRegex& program) {
    return onig_new(&program, Units(text), Units(text) + text.size(), ONIG_OPTION_NONE, encoding,
                    syntaxes[static_cast<int>(syntax)], &info);
  };
  const int error = compile(pattern, regex->program_);
  if (error != ONIG_NORMAL) return Invalid("%s", ErrorText(error, info));
  // If this one does not compile, it stays null.
  if (syntax == Syntax::kOniguruma) compile(Unrolled(pattern), regex->for_long_runs_);
  return regex;
}

Regex::~Regex() {
  onig_free(program_);
  onig_free(for_long_runs_);
}

absl::StatusOr<std::optional<Regex::Match>> Regex::Find(std::string_view text, size_t from) const {
  thread_local Searcher searcher;
  int result = searcher.Search(program_, text, from, kUsualStackEntries);
  if (result == ONIGERR_MATCH_STACK_LIMIT_OVER) {
    static Mutex deep_search;  // One at a time, since one that is not unrolled may take a gibibyte.
    const MutexLock lock(deep_search);
    result = searcher.Search(for_long_runs_ != nullptr ? for_long_runs_ : program_, text, from,
                             kMostStackEntries);
  }
  if (result == ONIG_MISMATCH) return std::nullopt;
  static constexpr char kRefusal[] = "the tokenizer's pattern cannot split this text: %s";
  if (result < 0) return Invalid(kRefusal, ErrorText(result));
  const Match match{.begin = static_cast<size_t>(searcher.region->beg[0]),
                    .end = static_cast<size_t>(searcher.region->end[0])};
  // \K in a look-behind does this, and the caller would find the same match for ever.
  if (match.begin < from) return Invalid(kRefusal, "a match begins before the last one's end");
  return match;
}

}  // namespace lockstep
