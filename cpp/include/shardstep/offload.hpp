// What an optimizer keeps in host memory. The weights' device still does all the arithmetic, so
// the choice changes no bit of any result.
#pragma once

#include <cstdint>

namespace shardstep {

enum class Offload : std::uint8_t {
  kNone,
  kState,  // The state and a window's sums, which a step moves through the device in pieces.
  kAll,    // For the torch adapter: also the gradients that it gives to detail::send_gradient.
};

}  // namespace shardstep
