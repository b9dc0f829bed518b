// Copies between many tensors and one flat buffer, in one launch.
#pragma once

#include <cstdint>

#include "kernels/view.hpp"

namespace shardstep {

// Elements that lie in rows in a tensor, and one after another in the buffer. Chunks count them.
struct Piece {
  std::int32_t tensor = 0;
  std::int64_t flat_origin = 0;  // In elements of the buffer's type, like every offset in it.
  std::int64_t origin = 0;
  std::int64_t cols = 4;
  std::int64_t pitch = 4;

  SHARDSTEP_INLINE std::int64_t in_tensor(std::int64_t i) const {
    return origin + spread(i, cols, pitch);
  }
};

// An absent tensor is gathered as zeros.
enum class Move : std::uint8_t { kGather, kAdd, kScatter };

// The buffer's element type. kOwn is that of each piece's tensor.
enum class Wire : std::uint8_t { kFloat32, kFloat16, kOwn };

struct MoveArgs {
  Chunks chunks{};
  const Piece* pieces = nullptr;  // Null if each element has the same index on both sides.
  const View* tensors = nullptr;  // Null if every piece lies in `only`.
  View only{};
  void* flat = nullptr;
  Wire wire = Wire::kFloat32;
  Move move = Move::kGather;

  SHARDSTEP_INLINE Piece piece_of(const Chunk& chunk) const {
    return pieces != nullptr ? pieces[chunk.item] : Piece{};
  }
  SHARDSTEP_INLINE View view_of(const Piece& piece) const {
    return tensors != nullptr ? tensors[piece.tensor] : only;
  }
  SHARDSTEP_INLINE Scalar flat_scalar(const View& view) const {
    if (wire == Wire::kOwn) return view.scalar;
    return wire == Wire::kFloat16 ? Scalar::kFloat16 : Scalar::kFloat32;
  }
};

}  // namespace shardstep
