// Writes saved values into a parameter's state, from any region, format, dtype and device.
#pragma once

#include <optional>
#include <span>

#include "params/slots.hpp"
#include "sharding/region.hpp"

namespace shardstep {

// A tensor that begins with a region's elements.
struct Placed {
  Tensor tensor;
  Region region;
};

// Saved state that has this key brings the weight too, in another dtype than the live weight's.
inline constexpr const char* kWeightKey = "weight";

struct Filling {
  std::string name;
  std::vector<StateSlot> slots;  // Those to write.
  State live;                    // A tensor for each of the slots. A check needs none.
  Region region;                 // What the live state covers.
  State saved;                   // Under any keys. Each is flat, or shaped as its region.
  Region saved_region;
  std::int64_t count = 0;          // For a slot of kind kStep.
  std::optional<Placed> weight{};  // To be written, or for a slot that starts as it.
};

// Refuses what `fill_state` would: saved state that has another shape or dtype than a slot can
// take, that lacks some of the region, or that cannot be packed.
void check_filling(std::string_view call, const Filling& filling, Stream stream);

// Gives each slot its saved values, or else its first ones, and waits. One filling's saved state
// may be another's live state.
void fill_state(std::string_view call, std::span<Filling> fillings, Stream stream);

// Returns a saved weight in `dtype`, rounded as torch rounds, with the master that `wanted` has.
// All are flat, and on the host. It refuses a value that float16 cannot hold.
State recast(std::string_view call, const std::string& name, const State& saved, DType dtype,
             std::span<const StateSlot> wanted);

// Queues a copy of the target's elements from a source that has them all, in any floating dtype.
void copy_region(const Placed& to, const Placed& from, Stream stream);

}  // namespace shardstep
