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

// One entry, which says all that allocating, saving, loading and resharding need to know of it.
struct StateSlot {
  // What the kernels use it for. kStep is one number, kLines has a value for each line of the
  // tensor's matrices, and any other kind has a value for each element.
  enum class Kind : std::uint8_t { kStep, kMoment, kMaster, kLines };

  const char* key;
  const char* option = nullptr;  // The option without which the rule does not keep it.
  DType dtype = kFloat32;
  Kind kind = Kind::kMoment;
  bool paired = false;  // A value is two bytes along a last axis, since torch cannot gather int16.
  bool starts_as_weight = false;  // Otherwise it starts as zeros.
  DType completes{};              // For a master, the dtype of the weight that it adds bits to.
  std::array<const char*, 2> replaces{};  // The keys that hold the same in the default format.

  std::int64_t bytes() const { return paired ? 2 : dtype.bytes(); }
  // Whether it is cut as the weight is. The rest is whole on every rank.
  bool by_element() const { return kind != Kind::kStep && kind != Kind::kLines; }
  // Whether moments="bfloat16" applies to it.
  bool narrows() const { return kind == Kind::kMoment && !paired; }
};

// A float64, since torch's optimizers take no integer, and a state dict shares the live count.
inline constexpr StateSlot kStepSlot{"step", nullptr, kFloat64, StateSlot::Kind::kStep};
inline constexpr StateSlot kMeanSlot{"exp_avg"};
inline constexpr StateSlot kSquareSlot{"exp_avg_sq"};
inline constexpr StateSlot kPackedSlot{.key = "packed_moments",
                                       .dtype = kUInt8,
                                       .paired = true,
                                       .replaces = {kMeanSlot.key, kSquareSlot.key}};

// What a 16-bit weight keeps beside it under any rule. See Master.
inline constexpr StateSlot kMasterSlot{.key = "master",
                                       .kind = StateSlot::Kind::kMaster,
                                       .starts_as_weight = true,
                                       .completes = kFloat16};
inline constexpr StateSlot kRemainderSlot{.key = "master_remainder",
                                          .dtype = kInt16,
                                          .kind = StateSlot::Kind::kMaster,
                                          .completes = kBFloat16};
inline constexpr StateSlot kRemainder8Slot{.key = "master_remainder8",
                                           .dtype = kInt8,
                                           .kind = StateSlot::Kind::kMaster,
                                           .completes = kBFloat16,
                                           .replaces = {kRemainderSlot.key}};
// Those that a format adds to any rule's own.
inline constexpr std::array kFormatSlots{kPackedSlot, kMasterSlot, kRemainderSlot, kRemainder8Slot};

// All of a parameter's slots, from its rule's own in float32.
std::vector<StateSlot> slots_in(StateFormat format, std::span<const StateSlot> own);

// A view of packed moments as one uint16 for each element, or of a copy if they have gaps.
Tensor as_codes(const ErrorLabel& label, const Tensor& pairs, Stream stream);
// The reverse, for row-major codes.
Tensor as_pairs(const Tensor& codes);

// `given`, with those of the `wanted` slots that it holds in another form: packed moments or
// separate ones, a remainder of another width, and an integer step count. These are made on the
// CPU, rounded to nearest. It refuses moments that cannot be packed.
State converted(std::string_view call, const std::string& name, State given,
                std::span<const StateSlot> wanted, Stream stream);

}  // namespace shardstep
