#include "loaders/tokenizer/regex.h"

#define ONIG_ESCAPE_REGEX_T_COLLISION
#include <oniguruma.h>

#include <string>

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
  const int error = onig_new(&regex->program_, Units(pattern), Units(pattern) + pattern.size(),
                             ONIG_OPTION_NONE, encoding, syntaxes[static_cast<int>(syntax)], &info);
  if (error != ONIG_NORMAL) return Invalid("%s", ErrorText(error, info));
  return regex;
}

Regex::~Regex() { onig_free(program_); }

absl::StatusOr<std::optional<Regex::Match>> Regex::Find(std::string_view text, size_t from) const {
  thread_local Searcher searcher;
  int result = searcher.Search(program_, text, from, kUsualStackEntries);
  if (result == ONIGERR_MATCH_STACK_LIMIT_OVER) {
    static Mutex deep_search;  // One at a time, since each may take a gibibyte.
    const MutexLock lock(deep_search);
    result = searcher.Search(program_, text, from, kMostStackEntries);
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
