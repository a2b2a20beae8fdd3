// Refusals, limits and streaming. test_tokenizer_oracle.py checks the ids on real vocabularies.

#include "loaders/tokenizer/tokenizer.h"

#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "loaders/tokenizer/detokenizer.h"
#include "loaders/tokenizer/nfc.h"
#include "loaders/tokenizer/regex.h"
#include "tests/loaders/scratch_folder.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using Ids = std::vector<int32_t>;

// Ġ spells a space, and â Ĥ ¬ the three bytes of €. No token has the id 9.
constexpr char kFile[] = R"json({
  "truncation": {"max_length": 1}, "padding": {"strategy": {"Fixed": 64}, "pad_id": 10},
  "added_tokens": [{"id": 10, "content": "<s>", "special": true, "normalized": false,
                    "lstrip": false, "rstrip": false, "single_word": false}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "behavior": "Isolated", "invert": false,
     "pattern": {"Regex": "\\p{L}+|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]},
  "post_processor": {"type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
    "special_tokens": {"<s>": {"ids": [10]}}},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "dropout": null, "unk_token": null, "byte_fallback": false,
    "continuing_subword_prefix": "", "end_of_word_suffix": null,
    "vocab": {"a": 0, "b": 1, "Ġ": 2, "aa": 3, "ab": 4, "ĠĠ": 5, "â": 6, "Ĥ": 7, "¬": 8, "<s>": 10},
    "merges": ["a b", ["a", "a"], "Ġ Ġ"]}
})json";

constexpr int kMegabyte = 1 << 20;

std::string Repeated(std::string_view unit, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += unit;
  return text;
}

class TokenizerTest : public ScratchFolderTest {
 protected:
  absl::StatusOr<std::unique_ptr<Tokenizer>> LoadEdited(const std::string& from,
                                                        const std::string& to) {
    return Tokenizer::Load(Write("tokenizer.json", absl::StrReplaceAll(kFile, {{from, to}})));
  }
  Ids Encode(const std::string& text) const { return tokenizer_->Encode(text, false).value(); }

  std::unique_ptr<Tokenizer> tokenizer_ = Tokenizer::Load(Write("tokenizer.json", kFile)).value();
};

TEST_F(TokenizerTest, TheEarliestMergeWinsAndThenTheLeftmost) {
  EXPECT_THAT(Encode("aab"), ElementsAre(0, 4));
  EXPECT_THAT(Encode("aaa"), ElementsAre(3, 0));
}

TEST_F(TokenizerTest, TheTemplateAppliesOnlyWhenAskedFor) {
  EXPECT_THAT(tokenizer_->Encode("b<s>", true).value(), ElementsAre(10, 1, 10));
  EXPECT_THAT(Encode("b<s>"), ElementsAre(1, 10));
}

TEST_F(TokenizerTest, InvalidUtf8IsAnInvalidArgument) {
  for (const char* bad : {"\x80", "\xC0\x80", "\xE2\x82", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    const auto ids = tokenizer_->Encode(absl::StrCat("ab", bad), false);
    EXPECT_TRUE(absl::IsInvalidArgument(ids.status()));
    EXPECT_THAT(ErrorOf(ids), IsOneLineWith("not valid UTF-8 at byte 2"));
  }
}

// With any quadratic step, these would not finish.
TEST_F(TokenizerTest, MegabyteRunsAreEncoded) {
  EXPECT_TRUE(Encode(std::string(kMegabyte, 'a')) == Ids(kMegabyte / 2, 3));
  EXPECT_TRUE(Encode(std::string(kMegabyte, ' ')) == Ids(kMegabyte / 2, 5));
  EXPECT_EQ(Encode(Repeated("a ", kMegabyte / 2)).size(), kMegabyte);
  constexpr int kPairs = kMegabyte / 4;
  EXPECT_TRUE(ToNfc(Repeated("\u0301\u0323", kPairs)) ==
              Repeated("\u0323", kPairs) + Repeated("\u0301", kPairs));
}

TEST_F(TokenizerTest, AGroupMayRepeatBeyondTheUsualMatchStack) {
  tokenizer_ = LoadEdited(R"(\\p{L}+)", "(?:ab|b)+").value();
  EXPECT_TRUE(Encode(Repeated("ab", 500'000)) == Ids(500'000, 4));
}

TEST_F(TokenizerTest, BacktrackingIsLimitedByTheLengthOfTheText) {
  // Some 2^27 steps, which a limit that ignored the length would have to allow.
  tokenizer_ = LoadEdited(R"(\\p{L}+)", "(?:a+b?)+[12]").value();
  EXPECT_THAT(ErrorOf(tokenizer_->Encode(std::string(26, 'a'), false)),
              IsOneLineWith("the tokenizer's pattern cannot split this text: retry-limit"));
  EXPECT_EQ(Encode(std::string(10, 'a')), Ids(5, 3));

  // This gives back 12 million characters, one at a time.
  tokenizer_ = LoadEdited(R"(\\p{L}+)", "[xy]*[yz]|x+").value();
  EXPECT_EQ(Encode(std::string(12 * kMegabyte, 'x') + "b"), Ids{1});
}

TEST_F(TokenizerTest, ThreadsDoNotDisturbEachOther) {
  std::vector<std::jthread> threads;
  for (int run = 1; run <= 4; ++run) {
    const std::string text = Repeated(std::string(run, 'a') + "b ", 50'000);
    threads.emplace_back(
        [this, text, alone = Encode(text)] { EXPECT_TRUE(Encode(text) == alone); });
  }
}

TEST_F(TokenizerTest, IdsWithoutTextGiveNothing) {
  EXPECT_EQ(tokenizer_->size(), 11);
  EXPECT_EQ(tokenizer_->Decode(Ids{0, 9, -1, 11, 10, 1}, false), "a<s>b");
}

TEST_F(TokenizerTest, AStreamHoldsBackOnlyAnUnfinishedCharacter) {
  Detokenizer stream(*tokenizer_, /*skip_special_tokens=*/true);
  std::vector<std::string> texts;
  for (const int32_t id : {6, 10, 7, 8, 8, 6, 7, 0, 6, 7}) texts.push_back(stream.Push(id));
  EXPECT_THAT(texts, ElementsAre("", "", "", "€", "\uFFFD", "", "", "\uFFFDa", "", ""));
  EXPECT_EQ(stream.Flush(), "\uFFFD");
  EXPECT_EQ(stream.Push(1), "b");
  EXPECT_EQ(stream.Flush(), "");
}

TEST_F(TokenizerTest, WhatIsUnsupportedOrInconsistentIsRefusedByName) {
  const struct {
    const char* from;
    const char* to;
    std::string error;
  } kCases[] = {
      {R"("BPE")", R"("Unigram")", R"(model.type is "Unigram", which is not supported)"},
      {R"("NFC")", R"("NFKC")", R"(normalizer.type is "NFKC")"},
      {R"("Split")", R"("Metaspace")", R"(pre_tokenizer.pretokenizers[0].type is "Metaspace")"},
      {"Isolated", "Contiguous", R"(pre_tokenizer.pretokenizers[0].behavior is "Contiguous")"},
      {R"("ByteLevel", "add)", R"("Digits", "individual_digits": true, "add)",
       "pre_tokenizer has no ByteLevel step"},
      {R"("Split")", R"("ByteLevel")", "pre_tokenizer.pretokenizers[0]: ByteLevel must come last"},
      {"TemplateProcessing", "BertProcessing", R"(post_processor.type is "BertProcessing")"},
      {R"(, {"Sequence": {"id": "A"}})", "", "post_processor.single holds the text 0 times"},
      {R"({"ids": [10]})", "{}", R"(post_processor.special_tokens["<s>"].ids is missing)"},
      {R"({"type": "ByteLevel"})", R"({"type": "Fuse"})", R"(decoder.type is "Fuse")"},
      {R"({"type": "ByteLevel"})", "null", "decoder is missing"},
      {R"("dropout": null)", R"("dropout": 0.1)", "model.dropout is 0.1"},
      {R"(fallback": false)", R"(fallback": true)", "model.byte_fallback is true"},
      {R"(prefix": "")", R"(prefix": "##")", R"(model.continuing_subword_prefix is "##")"},
      {R"(suffix": null)", R"(suffix": "</w>")", R"(model.end_of_word_suffix is "</w>")"},
      {R"("unk_token": null)", R"("unk_token": "?")", R"(model.unk_token "?" is not in)"},
      {R"("b": 1)", R"("b": 0)", R"(model.vocab gives id 0 to both "a" and "b")"},
      {R"("b": 1)", R"("b": 4194304)", R"(model.vocab["b"] is 4194304, expected an id)"},
      {R"("a b")", R"("a b a")", R"(model.merges[0] is "a b a", expected two tokens)"},
      {R"("a b")", R"("b a")", R"(model.merges joins "b" and "a", but "ba" is not in)"},
      {R"("id": 10)", R"("id": 11)", R"(added_tokens[0]: "<s>" has id 11)"},
      {R"("lstrip": false)", R"("lstrip": "no")", R"(added_tokens[0].lstrip is "no")"}};
  for (const auto& [from, to, error] : kCases) {
    EXPECT_THAT(ErrorOf(LoadEdited(from, to)), IsOneLineWith("/tokenizer.json: " + error));
  }
}

TEST_F(TokenizerTest, ABrokenPatternIsRefusedOnOneLine) {
  for (const auto& [pattern, error] : {std::pair{"(", "unmatched parenthesis"},
                                       {R"(\\xE9)", "too short multibyte code"},
                                       {R"(\\p{No\nSuch})", "invalid character property name"}}) {
    EXPECT_THAT(ErrorOf(LoadEdited(R"(\\p{L}+)", pattern)), IsOneLineWith(error));
  }
}

TEST_F(TokenizerTest, APatternWhoseMatchesGoBackwardCannotHangIt) {
  tokenizer_ = LoadEdited(R"(\\p{L}+)", R"((?<=\\Ka))").value();
  EXPECT_THAT(ErrorOf(tokenizer_->Encode("aaa", false)), IsOneLineWith("a match begins before"));
}

TEST(Regex, GivesBackFromARunTooLongForItsUsualStackAsFromAShortOne) {
  struct Case {
    const char *pattern, *unit, *tail;
    int beyond_the_run;  // bytes
  };
  for (const auto& [pattern, unit, tail, beyond] : {Case{R"(\s+(?!\S)|\s+)", " ", "a", -1},
                                                    {R"(\s*[\r\n]+|x)", " ", "\n\n   ", 2},
                                                    {R"((?i:'s)| ?\p{L}+)", "é", "!", 0},
                                                    {R"([^\]\s]*a{20})", "a", "]a", 0},
                                                    {R"([a[b]]+b|\p{L}+?!)", "a", "bab!", 3}}) {
    const auto regex = Regex::Compile(pattern).value();
    for (const int count : {40, 1 << 20, (1 << 20) + 1, (1 << 20) + 15}) {
      std::string run;
      for (int i = 0; i < count; ++i) run += unit;
      const Regex::Match match = regex->Find(run + tail, 0).value().value_or(Regex::Match{1, 1});
      EXPECT_EQ(std::pair(match.begin, match.end), std::pair(size_t{0}, run.size() + beyond))
          << pattern << " " << count;
    }
  }
}

}  // namespace
}  // namespace lockstep
