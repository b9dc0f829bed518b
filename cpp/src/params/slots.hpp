// The entries of a parameter's state. Rules name their moments, and the rest are these.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.hpp"
#include "kernels/state_format.hpp"
#include "shardstep/optimizer.hpp"

namespace shardstep {

struct StateSlot {
  // kLines has a value for each line of the tensor's matrices.
  enum class Kind : std::uint8_t { kStep, kMoment, kMaster, kLines };

  const char* key;
  const char* option = nullptr;  // The option without which the rule does not keep it.
  DType dtype = kFloat32;
  Kind kind = Kind::kMoment;
  bool paired = false;  // A value is two bytes along a last axis, since torch cannot gather int16.

  std::int64_t bytes() const { return paired ? 2 : dtype.bytes(); }
  // Whether it has a value for each element, and so is cut as the weight is. The rest is whole.
  bool by_element() const { return kind == Kind::kMoment || kind == Kind::kMaster; }
};

inline constexpr StateSlot kStepSlot{"step", nullptr, kInt64, StateSlot::Kind::kStep};
inline constexpr StateSlot kMeanSlot{"exp_avg"};
inline constexpr StateSlot kSquareSlot{"exp_avg_sq"};
// It stands for those two.
inline constexpr StateSlot kPackedSlot{"packed_moments", nullptr, kUInt8, StateSlot::Kind::kMoment,
                                       true};

inline constexpr StateSlot kVarianceSlot{"neuron_variance", "normuon_beta", kFloat32,
                                         StateSlot::Kind::kLines};

// What a 16-bit weight keeps beside it under any rule. See Master.
inline constexpr StateSlot kMasterSlot{"master", nullptr, kFloat32, StateSlot::Kind::kMaster};
inline constexpr StateSlot kRemainderSlot{"master_remainder", nullptr, kInt16,
                                          StateSlot::Kind::kMaster};
inline constexpr StateSlot kRemainder8Slot{"master_remainder8", nullptr, kInt8,
                                           StateSlot::Kind::kMaster};

// All of a parameter's slots, from its rule's own in float32.
std::vector<StateSlot> slots_in(StateFormat format, std::span<const StateSlot> own);

// A view of packed moments as one uint16 for each element, or of a copy if they have gaps.
Tensor as_codes(const ErrorLabel& label, const Tensor& pairs, Stream stream);
// The reverse, for row-major codes.
Tensor as_pairs(const Tensor& codes);

// `given`, with those of the `wanted` keys that it holds in another form: packed moments or
// separate ones, and a remainder of another width. These are made on the CPU, rounded to nearest.
// It refuses moments that cannot be packed.
State converted(std::string_view call, const std::string& name, State given,
                std::span<const std::string> wanted, Stream stream);

}  // namespace shardstep
