// How a rule stores its moments.
#pragma once

#include <cstdint>

namespace shardstep {

// Arithmetic is float32 in every format, and what is narrowed is rounded stochastically. kPacked
// holds both of AdamW's moments in two bytes.
enum class MomentFormat : std::uint8_t { kFloat32, kBFloat16, kPacked };

}  // namespace shardstep
