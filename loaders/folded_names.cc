#include "loaders/folded_names.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace lockstep {
namespace {

constexpr size_t kLongestEntry = 1500;
constexpr int kMostParts = 32;  // Each takes over 100 bytes. The last holds the rest of the name.

// Such as "0-3,7" or "2,4,...,42".
std::string Ranges(const std::set<int64_t>& numbers) {
  const int64_t first = *numbers.begin(), step = *std::next(numbers.begin()) - first;
  const auto uneven = [&](int64_t a, int64_t b) { return b - a != step; };
  if (numbers.size() > 4 && step > 1 &&
      std::ranges::adjacent_find(numbers, uneven) == numbers.end()) {
    return absl::StrCat(first, ",", first + step, ",...,", *numbers.rbegin());
  }
  std::string text;
  for (const int64_t number : numbers) {
    if (!numbers.contains(number - 1)) {
      absl::StrAppend(&text, text.empty() ? "" : ",", number);
    } else if (!numbers.contains(number + 1)) {
      absl::StrAppend(&text, "-", number);
    }
  }
  return text;
}

}  // namespace

void FoldedNames::Add(const std::string& name, const std::string& note) {
  const std::vector<std::string> parts =
      absl::StrSplit(name.substr(0, kLongestEntry), absl::MaxSplits('.', kMostParts - 1));
  std::vector<std::string> key = parts;
  std::vector<std::pair<size_t, int64_t>> numbers;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (uint32_t number = 0;
        absl::SimpleAtoi(parts[i], &number) && parts[i] == absl::StrCat(number)) {
      key[i].assign(1, '.');  // No other part can be that.
      numbers.emplace_back(i, number);
    }
  }
  key.push_back(note);

  if (groups_.size() == most_groups_ && !index_.contains(key)) return;
  const auto [place, fresh] = index_.emplace(std::move(key), groups_.size());
  if (fresh) groups_.push_back({note, parts, std::vector<std::set<int64_t>>(parts.size())});
  Group& group = groups_[place->second];
  for (const auto& [part, number] : numbers) group.numbers[part].insert(number);
  ++group.count;
}

std::string FoldedNames::Group::Name() const {
  std::vector<std::string> shown;
  double combinations = 1;
  for (size_t i = 0; i < parts.size(); ++i) {
    const bool varies = numbers[i].size() > 1;
    shown.push_back(varies ? absl::StrCat("{", Ranges(numbers[i]), "}")
                           : absl::CHexEscape(parts[i]));
    if (varies) combinations *= static_cast<double>(numbers[i].size());
  }
  std::string name = absl::StrJoin(shown, ".");
  if (name.size() > kLongestEntry) name = name.substr(0, kLongestEntry) + "...";
  const bool some = static_cast<double>(count) < combinations;
  return absl::StrCat(some ? absl::StrCat(count, " of ") : "", name);
}

}  // namespace lockstep
