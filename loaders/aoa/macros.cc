#include "loaders/aoa/macros.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

namespace lockstep::aoa {
namespace {

// In the order of nesting, outermost first. The offset's spelling starts with the layer's.
enum Hole : uint8_t { kExpert, kOffset, kLayer, kStar, kHoles };
constexpr std::string_view kSpellings[kHoles] = {"$EXPERT_ID", "$LAYER_ID_OFFSET", "$LAYER_ID",
                                                 "*"};

using Numbers = std::array<int64_t, kHoles>;
constexpr int64_t kUnset = -1;
constexpr Numbers kNone = {kUnset, kUnset, kUnset, kUnset};
// Names, in the order of their numbers.
using Matches = std::set<std::pair<Numbers, std::string>>;

// kHoles if `text` starts with none.
int HoleAt(std::string_view text) {
  if (text[0] != '$' && text[0] != '*') return kHoles;
  int hole = 0;
  while (hole < kHoles && !text.starts_with(kSpellings[hole])) ++hole;
  return hole;
}

// One bit for each placeholder. A star is none.
unsigned PlaceholdersOf(std::string_view pattern) {
  unsigned found = 0;
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (const int hole = HoleAt(pattern.substr(i)); hole < kStar) found |= 1u << hole;
  }
  return found;
}

std::string PrefixOf(const std::string& pattern) {
  return pattern.substr(0, pattern.find_first_of("$*"));
}

// A hole takes a whole run of digits.
std::optional<Numbers> Match(std::string_view pattern, std::string_view name) {
  Numbers numbers = kNone;
  while (!pattern.empty() && !name.empty()) {
    const int hole = HoleAt(pattern);
    size_t length = 1;
    if (hole < kHoles) {
      uint32_t number = 0;
      const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), number);
      length = end - name.data();
      if (error != std::errc()) return std::nullopt;
      if (numbers[hole] != kUnset && numbers[hole] != number) return std::nullopt;
      numbers[hole] = number;
    } else if (pattern[0] != name[0]) {
      return std::nullopt;
    }
    pattern.remove_prefix(hole < kHoles ? kSpellings[hole].size() : 1);
    name.remove_prefix(length);
  }
  return pattern.empty() && name.empty() ? std::optional(numbers) : std::nullopt;
}

std::string Fill(std::string_view pattern, const Numbers& numbers) {
  std::string name;
  while (!pattern.empty()) {
    const int hole = HoleAt(pattern);
    if (hole < kHoles && numbers[hole] != kUnset) {
      absl::StrAppend(&name, numbers[hole]);
      pattern.remove_prefix(kSpellings[hole].size());
    } else {
      name += pattern[0];
      pattern.remove_prefix(1);
    }
  }
  return name;
}

class Expander {
 public:
  Expander(const Sides& sides, Budget& budget) : sides_(sides), budget_(budget) {}

  absl::StatusOr<std::vector<Step>> Expand(const Statement& statement) {
    statement_ = &statement;
    LS_ASSIGN_OR_RETURN(const std::set<Numbers> instances, Instances());
    std::vector<Step> steps;
    for (const Numbers& numbers : instances) {
      Numbers shifted = numbers;
      if (numbers[kOffset] == 0 && !statement.right.empty()) {
        return statement.Error("$LAYER_ID_OFFSET matches layer 0, which has no layer before it");
      }
      if (numbers[kOffset] != kUnset) --shifted[kOffset];
      Step step{&statement};
      LS_ASSIGN_OR_RETURN(const bool left, List(statement.left, numbers, sides_.left, step.left));
      if (!left) continue;
      LS_ASSIGN_OR_RETURN(const bool right,
                          List(statement.right, shifted, sides_.right, step.right));
      if (!right) continue;
      LS_RETURN_IF_ERROR(CheckArity(step));
      for (const Operand& made : backward() ? step.left : step.right) {
        if (IsScratch(made.name)) scratch_[made.name];
      }
      steps.push_back(std::move(step));
    }
    return steps;
  }

 private:
  bool backward() const { return sides_.left == nullptr; }

  absl::Status Located(const absl::Status& status) const {
    return status.ok() ? status : statement_->Error(std::string(status.message()));
  }

  absl::StatusOr<Matches> Find(const std::string& pattern, const TensorMap* tensors) {
    if (IsScratch(pattern)) tensors = &scratch_;
    Matches found;
    if (tensors == nullptr) return found;
    const std::string prefix = PrefixOf(pattern);
    for (auto entry = tensors->lower_bound(prefix);
         entry != tensors->end() && entry->first.starts_with(prefix); ++entry) {
      LS_RETURN_IF_ERROR(Located(budget_.Visit(4 + std::ssize(pattern) / 16)));
      if (const auto numbers = Match(pattern, entry->first)) found.emplace(*numbers, entry->first);
    }
    return found;
  }

  // The values that the placeholders take together, as on the left.
  absl::StatusOr<std::set<Numbers>> Instances() {
    const Statement& statement = *statement_;
    unsigned all = 0;
    for (const auto* side : {&statement.left, &statement.right}) {
      for (const Name& name : *side) all |= PlaceholdersOf(name.text);
    }
    if (all == 0) return std::set{kNone};
    for (const Name& name : statement.right) {
      if (PlaceholdersOf(name.text) == all) continue;
      return statement.Error(name.place, "a result must hold all of the statement's placeholders");
    }

    std::set<Numbers> instances;
    const auto drive = [&](const Name& name, const TensorMap* tensors, int shift) -> absl::Status {
      const std::string pattern =
          name.range ? absl::StrCat(name.text, "_", name.range->first) : name.text;
      LS_ASSIGN_OR_RETURN(const Matches found, Find(pattern, tensors));
      for (auto [numbers, tensor] : found) {
        numbers[kStar] = kUnset;
        if (!Match(Fill(pattern, numbers), tensor)) {
          return statement.Error(
              name.place, Quoted(tensor) + " has a leading zero, which a placeholder cannot keep");
        }
        if (numbers[kOffset] != kUnset) numbers[kOffset] += shift;
        instances.insert(numbers);
      }
      return absl::OkStatus();
    };
    bool driven = false;
    for (const Name& name : statement.left) {
      if (backward() || PlaceholdersOf(name.text) != all || (driven && !sides_.partial)) continue;
      LS_RETURN_IF_ERROR(drive(name, sides_.left, 0));
      driven = true;
    }
    if (driven || statement.right.empty()) return instances;
    LS_RETURN_IF_ERROR(drive(statement.right[0], sides_.left, 1));
    for (const Name& name : statement.right) LS_RETURN_IF_ERROR(drive(name, sides_.right, 1));
    return instances;
  }

  bool MayLack(const std::string& input, const Numbers& numbers) const {
    const auto& optional = sides_.may_be_absent;
    const auto filled = [&](const Name& name) { return Fill(name.text, numbers); };
    return sides_.partial ||
           (optional &&
            (optional(input) || std::ranges::all_of(statement_->right, optional, filled)));
  }

  // False if a star matches nothing where that is no error.
  absl::StatusOr<bool> List(const std::vector<Name>& names, const Numbers& numbers,
                            const TensorMap* tensors, std::vector<Operand>& operands) {
    for (const Name& name : names) {
      const std::string filled = Fill(name.text, numbers);
      if (filled.find('$') != std::string::npos) {
        return statement_->Error(name.place,
                                 "the placeholders are $LAYER_ID, $EXPERT_ID and $LAYER_ID_OFFSET");
      }
      Matches stars;
      if (filled.find('*') == std::string::npos) {
        stars.emplace(kNone, filled);
      } else if (statement_->count) {
        for (int64_t i = 0; i < *statement_->count; ++i) {
          const Numbers star = {kUnset, kUnset, kUnset, i};
          stars.emplace(star, Fill(filled, star));
        }
      } else {
        LS_ASSIGN_OR_RETURN(stars, Find(filled, tensors));
      }
      if (stars.empty()) {
        if (statement_->left.empty() || statement_->right.empty()) return false;
        if (&names == &statement_->left ? MayLack(filled, numbers) : sides_.partial_right) {
          return false;
        }
        return statement_->Error(
            name.place, tensors == nullptr ? "nothing shows what * stands for; add count=N"
                                           : absl::StrCat("no tensor matches ", Quoted(filled)));
      }
      const auto [begin, end] = name.range.value_or(std::pair(0, 1));
      LS_RETURN_IF_ERROR(
          Located(budget_.Keep(std::ssize(stars) * (end - begin) * (2 + std::ssize(filled) / 64))));
      for (const auto& [star, stem] : stars) {
        for (int64_t i = begin; i < end; ++i) {
          operands.push_back({name.range ? absl::StrCat(stem, "_", i) : stem, &name});
        }
      }
    }
    return true;
  }

  static absl::Status CheckArity(const Step& step) {
    const Statement& statement = *step.statement;
    const auto [fewer, more] = std::minmax({step.left.size(), step.right.size()});
    if (fewer == 0) return absl::OkStatus();
    if (fewer > 1) return statement.Error("one side must be a single name; use two statements");
    if (statement.fusion == Fusion::kNone) {
      if (more == 1 || statement.axis) return absl::OkStatus();
      return statement.Error("a split or a merge needs axis=N, and takes no other attribute");
    }
    const size_t parts = statement.fusion == Fusion::kFfn ? 2 : 3;
    if (more == parts || (more == 1 && statement.fusion != Fusion::kQkv)) return absl::OkStatus();
    return statement.Error(absl::StrFormat("this macro joins %d names, not %d", parts, more));
  }

  const Sides& sides_;
  Budget& budget_;
  const Statement* statement_ = nullptr;
  TensorMap scratch_;  // the names that exist so far
};

}  // namespace

absl::StatusOr<Expansion> Expand(const Program& program, const Sides& sides, Budget& budget) {
  Expander expander(sides, budget);
  const size_t count = program.statements.size();
  std::vector<std::vector<Step>> steps(count);
  for (size_t i = 0; i < count; ++i) {
    const size_t index = sides.left != nullptr ? i : count - 1 - i;
    LS_ASSIGN_OR_RETURN(steps[index], expander.Expand(program.statements[index]));
  }
  Expansion expansion;
  for (size_t i = 0; i < count; ++i) {
    if (steps[i].empty()) expansion.idle.push_back(&program.statements[i]);
    std::ranges::move(steps[i], std::back_inserter(expansion.steps));
  }
  return expansion;
}

Writers::Writers(const Program& program) {
  for (const Statement& statement : program.statements) {
    for (const Name& name : statement.right) {
      const std::string pattern = name.range ? name.text + "_*" : name.text;
      if (const std::string prefix = PrefixOf(pattern); prefix == pattern) {
        plain_.emplace(pattern, &statement);
      } else {
        patterns_.emplace(prefix, std::pair(pattern, &statement));
      }
    }
  }
}

absl::StatusOr<const Statement*> Writers::Of(const std::string& name, Budget& budget) const {
  if (const auto found = plain_.find(name); found != plain_.end()) return found->second;
  // A prefix ends where a number starts.
  constexpr char kDigits[] = "0123456789";
  for (size_t at = name.find_first_of(kDigits); at != name.npos;
       at = name.find_first_of(kDigits, at + 1)) {
    LS_RETURN_IF_ERROR(budget.Visit(1 + static_cast<int64_t>(at) / 16));
    for (auto [entry, end] = patterns_.equal_range(name.substr(0, at)); entry != end; ++entry) {
      LS_RETURN_IF_ERROR(budget.Visit(4));
      if (Match(entry->second.first, name)) return entry->second.second;
    }
  }
  return nullptr;
}

}  // namespace lockstep::aoa
