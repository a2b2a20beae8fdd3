#include "loaders/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <limits>
#include <string>

#include "base/check.h"
#include "base/status.h"
#include "loaders/tokenizer/oniguruma_syntax.h"

namespace lockstep {
namespace {

struct Free {
  void operator()(pcre2_compile_context* context) const { pcre2_compile_context_free(context); }
  void operator()(pcre2_match_context* context) const { pcre2_match_context_free(context); }
  void operator()(pcre2_match_data* data) const { pcre2_match_data_free(data); }
};

template <typename T>
std::unique_ptr<T, Free> Own(T* allocated) {
  LS_CHECK(allocated != nullptr);
  return std::unique_ptr<T, Free>(allocated);
}

PCRE2_SPTR Units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string ErrorText(int error) {
  PCRE2_UCHAR text[256] = {};
  pcre2_get_error_message(error, text, sizeof(text));
  return reinterpret_cast<const char*>(text);
}

// For one match in `bytes` of text. Giving back one character of a run counts as a step, so a fixed
// limit would either refuse long runs or let a pattern that backtracks without end run for seconds.
pcre2_match_context* Limits(size_t bytes) {
  constexpr size_t kSteps = 10'000'000, kStepsPerByte = 64;
  constexpr uint32_t kHeapKibibytes = 1 << 20;
  thread_local const auto limits = Own(pcre2_match_context_create(nullptr));
  pcre2_set_match_limit(limits.get(), std::min<size_t>(kSteps + kStepsPerByte * bytes,
                                                       std::numeric_limits<uint32_t>::max()));
  pcre2_set_heap_limit(limits.get(), kHeapKibibytes);
  return limits.get();
}

}  // namespace

struct Regex::Program {
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code{nullptr, pcre2_code_free};
};

Regex::Regex() : program_(std::make_unique<Program>()) {}
Regex::~Regex() = default;

absl::StatusOr<std::unique_ptr<Regex>> Regex::Compile(std::string_view pattern) {
  LS_ASSIGN_OR_RETURN(const std::string translated, OnigurumaToPcre2(pattern));
  return Build(translated, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE);
}

absl::StatusOr<std::unique_ptr<Regex>> Regex::Perl(std::string_view pattern) {
  return Build(pattern, PCRE2_NO_AUTO_CAPTURE);
}

absl::StatusOr<std::unique_ptr<Regex>> Regex::Literal(std::string_view text) {
  return Build(text, PCRE2_LITERAL);
}

absl::StatusOr<std::unique_ptr<Regex>> Regex::Build(std::string_view pattern, uint32_t options) {
  const auto context = Own(pcre2_compile_context_create(nullptr));
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  std::unique_ptr<Regex> regex(new Regex);
  Program& program = *regex->program_;
  program.code.reset(pcre2_compile(Units(pattern), pattern.size(), options | PCRE2_UTF, &error,
                                   &error_offset, context.get()));
  if (program.code == nullptr) return Invalid("%s", ErrorText(error));
  // Where this fails, as it does without executable memory, PCRE2 interprets the pattern.
  pcre2_jit_compile(program.code.get(), PCRE2_JIT_COMPLETE);
  return regex;
}

absl::StatusOr<std::optional<Regex::Match>> Regex::Find(std::string_view text, size_t from) const {
  const auto run = [&](uint32_t options, pcre2_match_data* data) {
    return pcre2_match(program_->code.get(), Units(text), text.size(), from,
                       options | PCRE2_NO_UTF_CHECK, data, Limits(text.size() - from));
  };
  thread_local const auto reused = Own(pcre2_match_data_create(1, nullptr));
  pcre2_match_data* data = reused.get();
  int result = run(0, data);

  // A long repeat of a group outgrows the JIT's stack. The interpreter uses the heap, and leaves
  // that memory in the match data, so it gets its own.
  std::unique_ptr<pcre2_match_data, Free> own;
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
    own = Own(pcre2_match_data_create(1, nullptr));
    data = own.get();
    result = run(PCRE2_NO_JIT, data);
  }
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) {
    return Invalid("the tokenizer's pattern cannot split this text: %s", ErrorText(result));
  }
  const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data);
  return Match{.begin = offsets[0], .end = offsets[1]};
}

}  // namespace lockstep
