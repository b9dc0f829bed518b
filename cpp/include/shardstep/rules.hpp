// The update rules that a group may have.
#pragma once

#include <variant>

#include "shardstep/adamw.hpp"
#include "shardstep/muon.hpp"

namespace shardstep {

struct Frozen {
  bool operator==(const Frozen&) const = default;
};

// A new rule goes last, so that each keeps its index.
using Rule = std::variant<Frozen, AdamW, Muon>;

}  // namespace shardstep
