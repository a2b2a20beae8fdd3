// The limits of the Jinja library. test_jinja.py compares its texts with Jinja2's.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <thread>
#include <vector>

#include "loaders/chat/chat_json.h"
#include "loaders/chat/jinja/template.h"

namespace lockstep::jinja {
namespace {

using nlohmann::ordered_json;
using ::testing::HasSubstr;

constexpr Limits kSmall = {.steps = 1'000'000, .memory_bytes = 4 << 20, .text_bytes = 1 << 20};

// The text, or the error.
std::string Outcome(const std::string& source, const ordered_json& x = nullptr) {
  const absl::StatusOr<Template> parsed = Template::Parse(source);
  const absl::StatusOr<std::string> text =
      parsed.ok() ? parsed->Render({{"x", &x}}, kSmall) : parsed.status();
  return text.ok() ? *text : std::string(text.status().message());
}

std::string Times(int count, const std::string& piece) {
  std::string text;
  for (int i = 0; i < count; ++i) text += piece;
  return text;
}

// Applies `step` to ns.v, which starts as `first`, and then prints `last`.
std::string Iterated(const std::string& first, int count, const std::string& step,
                     const std::string& last = "'done'") {
  return "{% set ns = namespace(v=" + first + ") %}{% for i in range(" + std::to_string(count) +
         ") %}{% set ns.v = " + step + " %}{% endfor %}{{ " + last + " }}";
}

TEST(JinjaLimits, LongWorkIsCutShort) {
  const std::string text = "'é ' * 100000";
  const std::vector<std::string> sources = {
      "{% set r = range(1000) %}" + Times(3, "{% for i in r %}") + Times(3, "{% endfor %}"),
      "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
      // These have 2^60 leaves, and take almost no memory.
      Iterated("1", 60, "[ns.v, ns.v]", "ns.v == ns.v"),
      Iterated("1", 60, "(ns.v, ns.v)", "ns.v in {}"), Iterated(text, 1000, "ns.v | upper"),
      Iterated(text, 1000, "ns.v if 'x' not in ns.v"), Iterated(text, 1000, "ns.v if ns.v[100000]"),
      Iterated(text, 1000, "ns.v if ns.v.strip(ns.v) == ''"),
      Iterated("range(10000) | list", 1000, "ns.v | sort"), "{{ range(10000) | unique | list }}"};
  for (const std::string& source : sources) {
    EXPECT_EQ(Outcome(source), "line 1: rendering takes more than the limit of 1000000 steps")
        << source;
  }
}

TEST(JinjaLimits, NoTextGrowsPastTheLimit) {
  const std::string kilobyte = "('a' * 1000)";
  const std::vector<std::string> sources = {
      "{{ " + kilobyte + " * 9223372036854775807 }}",
      Iterated("'a'", 60, "ns.v + ns.v"),
      Iterated("'a'", 60, "ns.v ~ ns.v"),
      Iterated(kilobyte, 60, "[ns.v, ns.v]", "ns.v | tojson"),
      "{{ (" + kilobyte + " * 2).replace('a', " + kilobyte + ") }}",
      "{{ range(2000) | join(" + kilobyte + ") }}",
      "{% set s = " + kilobyte + " %}{% for i in range(2000) %}{{ s }}{% endfor %}"};
  for (const std::string& source : sources) {
    EXPECT_EQ(Outcome(source), "line 1: a text is longer than the limit of 1048576 bytes")
        << source;
  }
}

TEST(JinjaLimits, MemoryCountsWhatIsAlive) {
  const std::string piece = "('a' * 1000 * 100)";
  EXPECT_EQ(Outcome(Iterated("[]", 100, "[" + piece + "]")), "done");
  const std::vector<std::string> sources = {
      Iterated("[]", 100, "ns.v + [" + piece + "]"), "{{ [0] * 9223372036854775807 }}",
      "{{ " + piece + " | list }}",
      "{% macro m() %}{{ " + piece + " }}{{ m() }}{% endmacro %}{{ m() }}"};
  for (const std::string& source : sources) {
    EXPECT_THAT(Outcome(source), HasSubstr("limit of 4194304 bytes of memory")) << source;
  }
}

TEST(JinjaLimits, NothingNestsWithoutBound) {
  constexpr int kDeep = 5000;
  for (const char* opening :
       {"(", "[", "{1: ", "not ", "-", "x(", "x[", "1 if 1 else ", "x is eq ["}) {
    const std::string closing = std::string(opening).ends_with('(')     ? ")"
                                : std::string(opening).ends_with('[')   ? "]"
                                : std::string(opening).starts_with('{') ? "}"
                                                                        : "";
    EXPECT_THAT(Outcome("{{ " + Times(kDeep, opening) + "1" + Times(kDeep, closing) + " }}"),
                HasSubstr("limit of 200 levels"))
        << opening;
  }
  for (const char* link : {" + 1", ".a", "[0]", "()", " | trim", " if 1"}) {
    EXPECT_THAT(Outcome("{{ x" + Times(kDeep, link) + " }}"), HasSubstr("limit of 200 levels"));
  }
  EXPECT_THAT(Outcome(Times(kDeep, "{% if 1 %}")), HasSubstr("limit of 200 levels"));
  EXPECT_THAT(Outcome("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"),
              HasSubstr("macro calls are nested deeper than the limit of 100 levels"));
  EXPECT_THAT(
      Outcome("{% macro m() %}{{ m()" + Times(150, " | trim") + " }}{% endmacro %}{{ m() }}"),
      HasSubstr("limit of 1000 levels"));
  for (const char* step : {"[ns.v]", "{1: ns.v}", "[ns.v] | select"}) {
    EXPECT_THAT(Outcome(Iterated("1", kDeep, step)), HasSubstr("limit of 100 levels")) << step;
  }
  EXPECT_THAT(Outcome("", ordered_json::parse(Times(kDeep, "[") + Times(kDeep, "]"))),
              HasSubstr("limit of 100 levels"));
}

TEST(JinjaLimits, AHugeTemplateIsRefused) {
  EXPECT_THAT(Outcome(std::string((1 << 20) + 1, 'a')), HasSubstr("the limit is 1048576"));
  EXPECT_THAT(Outcome(Times(20'000, "{{x}}")), HasSubstr("limit of 50000 tokens"));
  EXPECT_THAT(Outcome("{{ " + std::string(201, 'x') + " }}"), HasSubstr("limit of 200 bytes"));
}

TEST(Jinja, BrokenUtf8IsAnError) {
  EXPECT_EQ(Outcome("a\n\xC3"), "line 2: this is not UTF-8");
  EXPECT_THAT(Outcome("{{ x }}", "\xED\xA0\x80"), HasSubstr("is not valid UTF-8"));
}

TEST(Jinja, ThreadsShareATemplate) {
  const absl::StatusOr<Template> parsed = Template::Parse(Iterated("''", 500, "ns.v ~ x", "ns.v"));
  ASSERT_TRUE(parsed.ok());
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (const char* word : {"a", "b", "c", "d"}) {
    threads.emplace_back([&parsed, word] {
      const ordered_json x = word;
      EXPECT_EQ(parsed->Render({{"x", &x}}).value_or(""), Times(500, word));
    });
  }
}

TEST(ChatJson, KeepsWhatPythonKeeps) {
  const auto value = ParseChatJson(R"({"z": 1, "a": [1E2, -0, -18446744073709551616], "z": {}})");
  ASSERT_TRUE(value.ok());
  EXPECT_EQ(Outcome("{{ x }}", *value), "{'z': {}, 'a': [100.0, 0, -18446744073709551616]}");
}

}  // namespace
}  // namespace lockstep::jinja
