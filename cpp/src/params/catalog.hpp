// The trained parameters of all ranks together, in an order that is the same on each.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "params/param_table.hpp"
#include "sharding/tiling.hpp"

namespace shardstep {

struct Catalog {
  static constexpr int kUnshared = -1;

  struct Entry {
    std::string name;
    Shape shape;
    Rule rule;  // Only its structure counts.
    std::shared_ptr<const Tiling> tiling;
    std::size_t row = Param::kNoRow;  // In this rank's tables, if it lists the parameter.
    // Parameters with the same number are in one group on each rank that lists them, so their
    // options are compared together.
    int options = kUnshared;
    float inverse_limit = 0;  // As in RuleRow.
  };

  std::vector<Entry> entries;
  int shared_options = 0;

  std::vector<std::string> names() const {
    std::vector<std::string> all;
    all.reserve(entries.size());
    for (const Entry& entry : entries) all.push_back(entry.name);
    return all;
  }
};

}  // namespace shardstep
