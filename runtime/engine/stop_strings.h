#pragma once

#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// Watches a stream of text for stop strings, and holds back what may be the start of one.
class StopStrings {
 public:
  // The strings are valid UTF-8, not empty, and outlive the watcher.
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  struct Release {
    std::string text;
    std::string stop;        // the one that was found, if any; `text` then runs up to it
    size_t bytes_after = 0;  // of the pushed text, which follow that stop string
  };

  // A stop string that ends in `text` counts only if `armed`.
  Release Push(std::string_view text, bool armed);

  std::string Flush() { return std::move(held_); }

 private:
  std::span<const std::string> stops_;
  std::string held_;
};

}  // namespace lockstep
