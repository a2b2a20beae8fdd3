#include "runtime/control/pause_holds.h"

#include <algorithm>

#include "base/status.h"

namespace lockstep {

absl::StatusOr<int64_t> PauseHolds::Take(const std::string& holder, bool stops) {
  constexpr size_t kMaxHolders = 1024;
  if (holds_.size() == kMaxHolders && !holds_.contains(holder)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit is ", kMaxHolders, " pauses at once; ServerInfo lists them"));
  }
  Hold& hold = holds_.try_emplace(holder, Hold{++last_serial_}).first->second;
  hold.stops |= stops;
  return hold.serial;
}

const PauseHolds::Hold* PauseHolds::Find(const std::string& holder, int64_t serial) const {
  const auto found = holds_.find(holder);
  return found != holds_.end() && found->second.serial == serial ? &found->second : nullptr;
}

bool PauseHolds::any_stops() const {
  return std::ranges::any_of(holds_, [](const auto& each) { return each.second.stops; });
}

std::vector<std::string> PauseHolds::holders() const {
  std::vector<std::string> names;
  names.reserve(holds_.size());
  for (const auto& [name, hold] : holds_) names.push_back(name);
  return names;
}

}  // namespace lockstep
