#include "runtime/weights/load_plan.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "runtime/weights/pair_reader.h"
#include "runtime/weights/tensor_match.h"

namespace lockstep {
namespace {

using Read = LoadPlan::Read;
using Range = LoadPlan::Range;

constexpr int64_t kMostHeldBytes = int64_t{4} << 30;

// Any further layers under its prefix are not served.
bool IsOfServedMtp(absl::string_view name, const TensorTable& table) {
  return table.mtp && absl::ConsumePrefix(&name, table.mtp->prefix) &&
         (!absl::StartsWith(name, "layers.") || absl::StartsWith(name, "layers.0."));
}

class Planner {
 public:
  Planner(const TensorSource& source, const TensorTable& table, TensorProblems problems,
          const CompareRanges& compare)
      : source_(source),
        table_(table),
        compare_(compare),
        problems_(std::move(problems)),
        firsts_(table.slots.size()),
        mentioned_(table.slots.size()) {}

  absl::Status Add(const std::string& name, const StoredTensor& tensor) {
    const std::string plain = WithoutWrappers(name);
    const auto entry = table_.entries.find(plain);
    if (entry == table_.entries.end()) {
      if (table_.IsUnused(plain)) return absl::OkStatus();
      if (IsPastTheLastLayer(plain, table_.layers) && !IsOfServedMtp(plain, table_)) {
        ++plan_.skipped;
      } else if (const std::optional<std::string> owner = OwnerOfScales(name, table_)) {
        if (!source_.tensors().contains(*owner)) {
          problems_.Add(name, "scales without their tensor; the two come together");
        }
      } else if (tensor.bytes > 0 && !name.ends_with("rotary_emb.inv_freq")) {
        problems_.Add(name, "the model of config.json has no such tensor");
      }
      return absl::OkStatus();
    }
    const std::vector<int>& slots = entry->second.slots;
    for (const int slot : slots) mentioned_[slot] = true;
    const auto match = MatchTensor(source_.tensors(), name, table_, problems_);
    if (!match) return absl::OkStatus();

    std::string problem;
    Read read{.name = &name,
              .values = {match->type, &tensor},
              .scales = {match->scale_type, match->scales}};
    for (size_t i = 0; i < slots.size() && problem.empty(); ++i) {
      read.slot = slots[i];
      const Slot& slot = table_.slots[read.slot];
      read.values.offset +=
          std::exchange(read.values.bytes, slot.rows * slot.RowBytes(match->type));
      if (read.quantized()) {
        read.scales.offset +=
            std::exchange(read.scales.bytes, slot.scale_count() * SizeOf(match->scale_type));
      }
      LS_ASSIGN_OR_RETURN(problem, Assign(read));
    }
    if (!problem.empty()) problems_.Add(name, problem);
    return absl::OkStatus();
  }

  absl::StatusOr<LoadPlan> Finish(bool allow_missing) && {
    for (int i = 0; i < table_.target_slots() && !allow_missing; ++i) {
      if (!mentioned_[i]) problems_.Add(table_.slots[i].name, "missing");
    }
    LS_RETURN_IF_ERROR(problems_.status());

    std::ranges::sort(plan_.reads, {}, [&](const Read& read) {
      return (source_.sequential() ? read.later() : read.values).place();
    });
    if (source_.sequential() && PairReader::Peak(plan_.reads) > kMostHeldBytes) {
      return Invalid(
          "in this order, over %d GiB would wait between tensors and their scales; send each "
          "tensor's scales just before it",
          kMostHeldBytes >> 30);
    }
    std::vector<bool> filled(table_.slots.size());
    for (Read& read : plan_.reads) {
      read.repeats = filled[read.slot];
      filled[read.slot] = true;
    }
    return std::move(plan_);
  }

 private:
  // Returns the problem, if there is one.
  absl::StatusOr<std::string> Assign(const Read& read) {
    Read& first = firsts_[read.slot];
    const bool tied = first.name != nullptr && WithoutWrappers(*first.name) == "lm_head.weight";
    if (first.name == nullptr) {
      first = read;
    } else if (!source_.sequential()) {
      LS_ASSIGN_OR_RETURN(const bool same, HoldTheSame(first.values, read.values));
      LS_ASSIGN_OR_RETURN(const bool same_scales, HoldTheSame(first.scales, read.scales));
      if (same && same_scales) return "";
      return absl::StrCat("differs from ", *first.name, ", which holds the same weight",
                          tied ? " (tie_word_embeddings in config.json)" : "");
    } else if (!tied) {
      return "duplicates a weight that is given under another name";
    }
    plan_.reads.push_back(read);
    return "";
  }

  absl::StatusOr<bool> HoldTheSame(const Range& a, const Range& b) const {
    if (a.type != b.type || a.bytes != b.bytes) return false;
    if (const auto same = compare_ ? compare_(a, b) : std::nullopt) return *same;
    std::vector<std::byte> first, second;
    for (int64_t at = 0; at < a.bytes; at += std::ssize(first)) {
      first.resize(std::min<int64_t>(a.bytes - at, 1 << 20));
      second.resize(first.size());
      LS_RETURN_IF_ERROR(source_.Read(*a.tensor, a.offset + at, first));
      LS_RETURN_IF_ERROR(source_.Read(*b.tensor, b.offset + at, second));
      if (first != second) return false;
    }
    return true;
  }

  const TensorSource& source_;
  const TensorTable& table_;
  const CompareRanges& compare_;
  TensorProblems problems_;
  std::vector<Read> firsts_;  // by slot, as is the next
  std::vector<bool> mentioned_;
  LoadPlan plan_;
};

}  // namespace

bool IsPastTheLastLayer(absl::string_view name, size_t layers) {
  absl::ConsumePrefix(&name, "model.");
  absl::ConsumePrefix(&name, "language_model.");
  if (absl::StartsWith(name, "mtp.")) return true;
  size_t layer = 0;
  return absl::ConsumePrefix(&name, "layers.") &&
         absl::SimpleAtoi(name.substr(0, name.find('.')), &layer) && layer >= layers;
}

absl::StatusOr<LoadPlan> PlanLoad(const TensorSource& source, const TensorTable& table,
                                  bool allow_missing, TensorProblems problems,
                                  const CompareRanges& compare) {
  Planner planner(source, table, std::move(problems), compare);
  for (const auto& [name, tensor] : source.tensors()) LS_RETURN_IF_ERROR(planner.Add(name, tensor));
  return std::move(planner).Finish(allow_missing);
}

absl::Status CheckThatMtpIsFilled(const LoadPlan& plan, const TensorTable& table) {
  std::vector<bool> filled(table.slots.size());
  for (const Read& read : plan.reads) filled[read.slot] = true;
  TensorProblems problems;
  for (size_t i = table.target_slots(); i < filled.size(); ++i) {
    if (!filled[i]) problems.Add(table.slots[i].name, "missing");
  }
  return problems.status();
}

}  // namespace lockstep
