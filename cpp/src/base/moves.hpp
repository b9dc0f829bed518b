// Fixed lists of pieces in device memory, moved a batch at a time.
#pragma once

#include <vector>

#include "base/norms.hpp"

namespace shardstep {

struct PieceList {
  std::vector<Piece> pieces;
  std::vector<Interval> extents;  // Which of each piece's elements there are.
  std::vector<std::size_t> batches{0};

  void add(const Piece& piece, Interval extent) {
    pieces.push_back(piece);
    extents.push_back(extent);
  }
  void end_batch() { batches.push_back(pieces.size()); }
};

class Moves {
 public:
  Moves(Backend& backend, const PieceList& list, Stream stream)
      : backend_(&backend),
        pieces_(backend, list.pieces, stream),
        chunks_(backend, list.extents, stream),
        batches_(list.batches) {}

  // Completes `args` with the batch's pieces.
  void run(std::size_t batch, MoveArgs args, Stream stream) const {
    args.chunks = chunks_.of_items(batches_[batch], batches_[batch + 1]);
    args.pieces = pieces_.data();
    backend_->move(args, stream);
  }

 private:
  Backend* backend_;
  DeviceArray<Piece> pieces_;
  ChunkList chunks_;
  std::vector<std::size_t> batches_;
};

}  // namespace shardstep
