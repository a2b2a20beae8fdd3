#include "runtime/engine/stop_strings.h"

#include <algorithm>
#include <utility>

namespace lockstep {

StopStrings::Release StopStrings::Push(std::string_view text, bool armed) {
  const size_t old = held_.size();
  held_ += text;

  // The stop string that ends first wins, so that the result does not depend on token boundaries.
  size_t first_end = std::string::npos, cut = 0;
  for (const std::string& stop : armed ? stops_ : stops_.first(0)) {
    const size_t at = held_.find(stop, old - std::min(old, stop.size() - 1));
    if (at == std::string::npos || std::pair(at + stop.size(), at) >= std::pair(first_end, cut)) {
      continue;
    }
    first_end = at + stop.size();
    cut = at;
  }
  if (first_end != std::string::npos) {
    const std::string all = std::exchange(held_, {});
    return {all.substr(0, cut), all.substr(cut, first_end - cut), all.size() - first_end};
  }

  const auto may_begin_a_stop = [&](std::string_view tail) {
    return std::ranges::any_of(stops_,
                               [&](const std::string& stop) { return stop.starts_with(tail); });
  };
  while (cut < held_.size() && !may_begin_a_stop(std::string_view(held_).substr(cut))) ++cut;
  Release release{held_.substr(0, cut)};
  held_.erase(0, cut);
  return release;
}

}  // namespace lockstep
