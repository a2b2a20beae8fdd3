#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace lockstep {

// Joins names that differ only in their numbers and have the same note:
// "model.layers.{0-47}.mlp.gate.weight".
class FoldedNames {
 public:
  struct Group {
    std::string note;
    std::vector<std::string> parts;          // of the first name, between its dots
    std::vector<std::set<int64_t>> numbers;  // for each part that is one
    int64_t count = 0;

    // Escaped and of bounded length. It starts with "3 of " unless every combination is there.
    std::string Name() const;
  };

  explicit FoldedNames(size_t most_groups = SIZE_MAX) : most_groups_(most_groups) {}

  // Each name once. One that would need a group too many is left out.
  void Add(const std::string& name, const std::string& note);
  // In the order of their first names.
  const std::vector<Group>& groups() const { return groups_; }

 private:
  size_t most_groups_;
  std::vector<Group> groups_;
  std::map<std::vector<std::string>, size_t> index_;  // by the other parts, and the note
};

}  // namespace lockstep
