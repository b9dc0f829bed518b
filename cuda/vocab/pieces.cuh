// The plan of the lookup's gradient. A stable sort brings each id's tokens together, and each such
// run is cut into pieces, so that a frequent id is shared among blocks. Atomics only hand out
// places in lists: the order of every sum follows from the ids alone.
#pragma once

#include "vocab/rows.cuh"

namespace shardstep::cuda {

struct alignas(16) Piece {
  std::int32_t first;  // In sorted order.
  std::int32_t count;
  std::int32_t row;
  std::int32_t partial;  // Where its sum goes, or negative if it is its run's only piece.
};

struct LongRun {
  std::int32_t row;
  std::int32_t first_partial;
  std::int32_t pieces;
};

struct PieceCounts {
  std::int32_t large;
  std::int32_t small;
  std::int32_t partials;
  std::int32_t long_runs;
};

// Arrays in the call's scratch memory.
struct Pieces {
  Pieces(void* scratch, std::int64_t token_count, std::int64_t width);

  __device__ std::int32_t size() const { return counts->large + counts->small; }
  // The large come first, so that none is left to run alone at the end.
  __device__ const Piece& operator[](std::int64_t index) const {
    return list[index < counts->large ? index : room - 1 - (index - counts->large)];
  }

  PieceCounts* counts;
  std::uint32_t* keys[2];   // A row, or one past the last for a token that adds nothing.
  std::int32_t* tokens[2];  // Before the sort, and after it.
  Piece* list;              // The large from its start, and the small from its end.
  std::int64_t room;
  LongRun* long_runs;
  float* partials;
  char* for_sort;
  std::size_t sort_bytes = 0;
  std::int64_t bytes = 0;
};

// Queues the work that fills them in, on the current device.
void cut_into_pieces(const VocabGradientArgs& args, const Pieces& pieces, Stream stream);

}  // namespace shardstep::cuda
