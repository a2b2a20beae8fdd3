#include "runtime/executor/layouts.h"

#include <algorithm>
#include <climits>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/ops.h"

namespace lockstep {
namespace {

// Every rank of a group needs a head of every mixer. Other outputs may leave a rank without a
// share.
int FewestHeads(const ModelSpec& spec) {
  const auto heads = []<typename Mixer>(const Mixer& mixer) {
    if constexpr (std::is_same_v<Mixer, GatedDeltaNet>) {
      return mixer.value_heads;
    } else {
      return mixer.heads;
    }
  };
  int fewest = INT_MAX;
  for (int layer = 0; layer < spec.num_layers() + (spec.mtp ? 1 : 0); ++layer) {
    fewest = std::min(fewest, std::visit(heads, spec.layer(layer).mixer));
  }
  return fewest;
}

}  // namespace

absl::Status CheckLayout(const ModelSpec& spec, const ParallelLayout& layout) {
  const int heads = FewestHeads(spec), most = std::min(heads, JoinColumnsArgs::kMostPieces);
  if (layout.tp > most) {
    return Invalid("--tensor-parallel-size is %d, and this model has %d heads a layer; use 1 to %d",
                   layout.tp, heads, most);
  }
  const int experts = spec.routes().experts;
  if (layout.ep <= std::max(experts, 1)) return absl::OkStatus();
  std::string sizes = absl::StrCat("--tensor-parallel-size alone, from 1 to ", most);
  if (experts >= layout.tp) {
    sizes = layout.tp == 1 ? absl::StrCat("1 to ", experts)
                           : absl::StrCat("a multiple of ", layout.tp, " up to ",
                                          experts / layout.tp * layout.tp);
  }
  return Invalid("--expert-parallel-size is %d, and this model has %d experts a layer; use %s",
                 layout.ep, experts, sizes);
}

// A group exchanges several times in a layer, so it leaves its host only if nothing else can.
std::vector<ParallelLayout> UsualLayouts(const ModelSpec& spec, int ranks) {
  constexpr int kRanksOfHost = 8;
  std::vector<ParallelLayout> layouts;
  if (ranks > kRanksOfHost && ranks % kRanksOfHost != 0) return layouts;
  if (ranks <= kRanksOfHost || spec.routes().experts == 0) layouts.push_back({.tp = ranks});
  for (int tp = 1; ranks > 1 && tp <= std::min(ranks, kRanksOfHost); ++tp) {
    if (std::min(ranks, kRanksOfHost) % tp == 0) layouts.push_back({.tp = tp, .ep = ranks});
  }
  std::erase_if(layouts, [&](const auto& layout) { return !CheckLayout(spec, layout).ok(); });
  return layouts;
}

std::string FlagsOf(const ParallelLayout& layout) {
  const std::string tp = absl::StrCat("--tensor-parallel-size ", layout.tp);
  const std::string ep = absl::StrCat("--expert-parallel-size ", layout.ep);
  return !layout.exchanges_experts ? tp : layout.tp == 1 ? ep : absl::StrCat(tp, " ", ep);
}

}  // namespace lockstep
