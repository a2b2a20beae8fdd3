#include "loaders/tokenizer/added_tokens.h"

#include <utf8proc.h>

#include <algorithm>
#include <span>
#include <utility>

#include "loaders/tokenizer/newer_unicode.h"
#include "loaders/utf8.h"

namespace lockstep {
namespace {

bool IsWhiteSpace(int32_t c) {
  const utf8proc_category_t category = utf8proc_category(c);
  return (c >= '\t' && c <= '\r') || c == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// Unicode's \w: letters, marks, decimal and letter numbers, connectors, the two joiners, and the
// enclosed Latin letters, which are symbols by category.
bool IsWordCharacter(int32_t c) {
  const utf8proc_category_t category = utf8proc_category(OlderStandIn(c));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || c == 0x200C || c == 0x200D ||
         (c >= 0x24B6 && c <= 0x24E9) || (c >= 0x1F130 && c <= 0x1F149) ||
         (c >= 0x1F150 && c <= 0x1F169) || (c >= 0x1F170 && c <= 0x1F189);
}

bool TouchesWord(std::string_view before, std::string_view after) {
  return (!before.empty() && IsWordCharacter(LastUtf8Unit(before).code_point)) ||
         (!after.empty() && IsWordCharacter(FirstUtf8Unit(after).code_point));
}

size_t SkipSpaceForward(std::string_view text, size_t position) {
  while (position < text.size()) {
    const Utf8Unit unit = FirstUtf8Unit(text.substr(position));
    if (!IsWhiteSpace(unit.code_point)) break;
    position += unit.size;
  }
  return position;
}

// Never returns less than `limit`.
size_t SkipSpaceBackward(std::string_view text, size_t position, size_t limit) {
  while (position > limit) {
    const Utf8Unit unit = LastUtf8Unit(text.substr(0, position));
    if (!IsWhiteSpace(unit.code_point)) break;
    position -= unit.size;
  }
  return std::max(position, limit);
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens, bool split_special)
    : tokens_(std::move(tokens)), split_special_(split_special) {
  std::ranges::stable_sort(tokens_, {}, &AddedToken::content);
}

const AddedToken* AddedTokenFinder::LongestAtStart(std::string_view text) const {
  const AddedToken* longest = nullptr;
  // The tokens that share `depth` bytes with the text and go on. Sorted, they serve as a trie.
  std::span<const AddedToken> open = tokens_;
  for (size_t depth = 0; depth < text.size() && !open.empty(); ++depth) {
    const auto byte_at_depth = [depth](const AddedToken& token) {
      return static_cast<uint8_t>(token.content[depth]);
    };
    const auto same =
        std::ranges::equal_range(open, static_cast<uint8_t>(text[depth]), {}, byte_at_depth);
    open = {same.begin(), same.end()};
    for (; !open.empty() && open[0].content.size() == depth + 1; open = open.subspan(1)) {
      longest = open.data();
    }
  }
  return longest;
}

std::vector<AddedTokenFinder::Segment> AddedTokenFinder::Split(std::string_view text) const {
  std::vector<Segment> segments;
  size_t done = 0;
  size_t space_end = 0;  // remembered, so that no run of white space is walked twice
  for (size_t search = 0; search < text.size() && !tokens_.empty();) {
    const AddedToken* token = LongestAtStart(text.substr(search));
    if (token == nullptr) {
      ++search;
      continue;
    }
    // As in `tokenizers`, the search goes on from the token's own end: even if the token is then
    // rejected, and even through white space that it swallows.
    size_t begin = search;
    search += token->content.size();
    size_t end = search;
    if (token->special && split_special_) continue;
    if (token->single_word && TouchesWord(text.substr(0, begin), text.substr(end))) continue;
    if (token->lstrip) begin = SkipSpaceBackward(text, begin, done);
    if (token->rstrip) end = space_end = SkipSpaceForward(text, std::max(end, space_end));
    if (begin >= end) continue;  // The token before has swallowed all of this one.
    segments.push_back({.text = text.substr(done, std::max(begin, done) - done), .id = token->id});
    done = end;
  }
  segments.push_back({.text = text.substr(done)});
  return segments;
}

}  // namespace lockstep
