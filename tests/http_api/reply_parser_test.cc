#include "server/http/chat/reply_parser.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "loaders/json_syntax.h"

namespace lockstep::http::chat {

void PrintTo(const ReplyParts& parts, std::ostream* out) {
  *out << testing::PrintToString(parts.reasoning) << " " << testing::PrintToString(parts.content);
  for (const ToolCall& call : parts.tool_calls) *out << " " << call.name << call.arguments;
}

namespace {

using enum ToolCallFormat;

ReplyParts Parse(const ReplySyntax& syntax, std::string_view text, size_t piece) {
  ReplyParser parser(syntax);
  ReplyParts parts;
  for (; text.size() > piece; text.remove_prefix(piece)) {
    parser.Push(text.substr(0, piece), /*last=*/false, parts);
  }
  parser.Push(text, /*last=*/true, parts);
  return parts;
}

ReplyParts Parse(const ReplySyntax& syntax, std::string_view text) {
  ReplyParts whole = Parse(syntax, text, text.size());
  for (const size_t piece : {1, 2, 3, 7}) EXPECT_EQ(Parse(syntax, text, piece), whole) << text;
  return whole;
}

std::string Repeated(std::string_view text, int count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

TEST(ReplyParser, ReasoningOpensOnlyAtTheStartAndTakesOnlyNewlinesWithIt) {
  const ReplySyntax syntax{Reasoning::kOptional};
  EXPECT_EQ(Parse(syntax, "\n<think>\n a\n\nb \n</think>\n\n  c\n"),
            (ReplyParts{" a\n\nb ", "  c\n"}));
  for (const std::string text : {"a<think>b</think>", "\n\n<thin", "\n", " <think>", "</think>a"}) {
    EXPECT_EQ(Parse(syntax, text), (ReplyParts{"", text}));
  }
  EXPECT_EQ(Parse(syntax, "<think>cut\n</thi"), (ReplyParts{"cut\n</thi"}));
  EXPECT_EQ(Parse({}, "<think>a</think>"), (ReplyParts{"", "<think>a</think>"}));
}

TEST(ReplyParser, APromptMayEndInsideTheReasoning) {
  EXPECT_EQ(Parse({Reasoning::kOpen}, "\na</think>b</think>"), (ReplyParts{"a", "b</think>"}));
  EXPECT_EQ(Parse({Reasoning::kUnderWay}, "\na</think>b"), (ReplyParts{"\na", "b"}));
}

TEST(ReplyParser, ACallInTheReasoningIsNotMade) {
  EXPECT_EQ(Parse({Reasoning::kOpen, kGlm}, "<tool_call>f</tool_call></think>"),
            (ReplyParts{"<tool_call>f</tool_call>"}));
}

TEST(ReplyParser, TextAroundCallsIsKept) {
  EXPECT_EQ(Parse({.tool_calls = kGlm}, "a\n<tool_call>f</tool_call>\nb<tool_call>g</tool_call>\n"),
            (ReplyParts{"", "a\nb", {{"f", "{}"}, {"g", "{}"}}}));
}

TEST(ReplyParser, ACallThatCannotBeReadStaysInTheContent) {
  const std::pair<ToolCallFormat, std::string> cases[] = {
      {kHermes, R"({"name": "f", "arguments": {"a": }}</tool_call>)"},
      {kHermes, R"({"name": "f", "parameters": {"a": 1}}</tool_call>)"},
      {kHermes, R"({"name": 1, "arguments": {}}</tool_call>)"},
      {kHermes, R"({"name": "f", "arguments": {}})"},
      {kHermes, "<function=f></function></tool_call>"},
      {kQwenXml, "<function=f><parameter=a>1</function></tool_call>"},
      {kQwenXml, "<function=f>words</function></tool_call>"},
      {kQwenXml, "<function=f><parameter=a>1</parameter>words</function></tool_call>"},
      {kGlm, "f<arg_key>a</arg_key></tool_call>"},
      {kGlm, R"({"name":"f"}</tool_call>)"},
      {kQwenXml, "<function=f><parameter=a>1\n<parameter=b>2</parameter></function></tool_call>"},
      {kGlm,
       "f<arg_key>a</arg_key><arg_value>1<arg_key>b</arg_key><arg_value>2</arg_value></tool_call>"},
      {kGlm, "</tool_call>"}};
  for (const auto& [format, call] : cases) {
    const std::string text = "a\n\n<tool_call>\n" + call + "\n";
    EXPECT_EQ(Parse({.tool_calls = format}, text), (ReplyParts{"", text}));
  }
}

TEST(ReplyParser, ABrokenCallDoesNotHideTheNext) {
  EXPECT_EQ(Parse({.tool_calls = kHermes},
                  R"(<tool_call>{"</tool_call><tool_call>{"name": "f"}</tool_call>)"),
            (ReplyParts{"", R"(<tool_call>{"</tool_call>)", {{"f", "{}"}}}));
}

TEST(ReplyParser, ACallIsGivenAsSoonAsItCloses) {
  const ReplySyntax syntax{.tool_calls = kGlm};
  ReplyParts parts;
  ReplyParser(syntax).Push("a <tool_call>f</tool_call>b<tool", /*last=*/false, parts);
  EXPECT_EQ(parts, (ReplyParts{"", "a b", {{"f", "{}"}}}));
}

// Work that grew with the square of these would pass the test's time limit.
TEST(ReplyParser, AReplyThatRepeatsATagIsText) {
  for (const std::string& text :
       {Repeated(kCall, 200'000), Repeated("\n", 2'000'000),
        Repeated(kCall, 100'000) + Repeated(kCallEnd, 100'000),
        "<tool_call>f<arg_key>a</arg_key><arg_value>" + Repeated(kCallEnd, 200'000)}) {
    EXPECT_TRUE(Parse({Reasoning::kOptional, kGlm}, text, 5).content == text);
  }
}

TEST(ReplyParser, RandomRepliesGiveJsonAndDoNotDependOnTheirCuts) {
  const std::vector<std::string_view> words = {kThink,
                                               kThinkEnd,
                                               kCall,
                                               kCall,
                                               kCallEnd,
                                               kCallEnd,
                                               "\n",
                                               " ",
                                               "f",
                                               "<",
                                               "'",
                                               "\\",
                                               "[1]",
                                               R"({"name": "f"}</tool_call>)",
                                               "<tool_call><function=f><parameter=a>",
                                               "</parameter><parameter=b>",
                                               "</parameter></function></tool_call>",
                                               "<tool_call>f<arg_key>a</arg_key><arg_value>",
                                               "</arg_value></tool_call>",
                                               "None",
                                               R"(1,"x":2)",
                                               "\\U0001f600"};
  std::mt19937 random(1);
  int calls[3] = {};
  for (int round = 0; round < 30'000; ++round) {
    std::string text;
    for (size_t left = random() % 12; left > 0; --left) text += words[random() % words.size()];
    const ReplySyntax syntax{static_cast<Reasoning>(random() % 4),
                             static_cast<ToolCallFormat>(round % 3)};
    for (const ToolCall& call : Parse(syntax, text).tool_calls) {
      EXPECT_TRUE(CheckJsonObject(call.arguments).ok()) << call.arguments;
      EXPECT_TRUE(Input(call.arguments)["x"].is_null()) << call.arguments;
      ++calls[round % 3];
    }
  }
  for (const int count : calls) EXPECT_GT(count, 10);
}

TEST(ParameterTypes, TheSchemaDecidesWhatBareTextIs) {
  const ParameterTypes types(Input(R"([{"function": {"name": "f", "parameters": {
      "$defs": {"Digit": {"enum": ["1", "2"]}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}]}},
      "properties": {"text": {"type": "string"}, "count": {"type": "integer"},
                     "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                     "digit": {"$ref": "#/$defs/Digit"}, "loop": {"$ref": "#/$defs/Loop"},
                     "odd": 5}}}}, 7])"));
  const std::array<std::string, 3> cases[] = {
      {"text", "1", R"("1")"},
      {"text", "None", R"("None")"},
      {"count", " 123456789012345678901234567890 ", "123456789012345678901234567890"},
      {"count", "many", R"("many")"},
      {"maybe", "None", "null"},
      {"maybe", "true", R"("true")"},
      {"digit", "1", R"("1")"},
      {"loop", "1", "1"},
      {"odd", R"("a")", R"("\"a\"")"},
      {"unknown", R"({'a': [True, "it's", 'None \'"\x00\U000e0001']})",
       R"({"a": [true, "it's", "None '\"\u0000\udb40\udc01"]})"}};
  for (const auto& [parameter, text, json] : cases) {
    EXPECT_EQ(types.ToJson("f", parameter, text), json);
  }
}

}  // namespace
}  // namespace lockstep::http::chat
