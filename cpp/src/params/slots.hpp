// The entries of a parameter's state. Rules name their moments, and the rest are these.
#pragma once

#include <array>
#include <utility>

#include "shardstep/dtype.hpp"

namespace shardstep {

struct StateSlot {
  // All but a step count have a value for each element.
  enum class Kind : std::uint8_t { kStep, kMoment, kMaster };

  const char* key;
  const char* option = nullptr;  // The flag without which the rule does not keep it.
  DType dtype = kFloat32;
  Kind kind = Kind::kMoment;
};

inline constexpr StateSlot kStepSlot{"step", nullptr, kInt64, StateSlot::Kind::kStep};

// What a 16-bit weight keeps beside it under any rule. See Master.
inline constexpr std::array kMasterSlots{
    std::pair{kFloat16, StateSlot{"master", nullptr, kFloat32, StateSlot::Kind::kMaster}},
    std::pair{kBFloat16, StateSlot{"master_remainder", nullptr, kInt16, StateSlot::Kind::kMaster}},
};

}  // namespace shardstep
