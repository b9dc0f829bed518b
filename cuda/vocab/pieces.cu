#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "base/layout.hpp"
#include "vocab/pieces.cuh"

namespace shardstep::cuda {
namespace {

constexpr int kLarge = 8;

// Without memory, it sets `bytes` to what it needs.
void sort(const Pieces& pieces, void* memory, std::size_t& bytes, int bits, Stream stream) {
  check(cub::DeviceRadixSort::SortPairs(memory, bytes, pieces.keys[0], pieces.keys[1],
                                        pieces.tokens[0], pieces.tokens[1],
                                        static_cast<int>(pieces.room), 0, bits, native(stream)),
        "sorting ids");
}

__global__ __launch_bounds__(kThreads) void key_kernel(VocabGradientArgs args, Pieces pieces) {
  const std::int64_t token = thread_index();
  if (token == 0) *pieces.counts = {};
  if (token >= args.ids.count) return;
  const std::int64_t id = args.ids[token];
  if (!args.range.knows(id)) sound(args.alarm, id);
  pieces.keys[0][token] =
      static_cast<std::uint32_t>((args.takes(id) ? id : args.range.stop) - args.range.start);
  pieces.tokens[0][token] = static_cast<std::int32_t>(token);
}

// Doubles its stride and then halves it, since most runs are short.
__device__ std::int64_t run_length(const std::uint32_t* keys, std::int64_t left) {
  std::int64_t stride = 1;
  while (stride < left && keys[stride] == keys[0]) stride *= 2;
  std::int64_t last = stride / 2;
  for (stride /= 4; stride > 0; stride /= 2) {
    if (last + stride < left && keys[last + stride] == keys[0]) last += stride;
  }
  return last + 1;
}

// The thread at the head of a run lists its pieces.
__global__ __launch_bounds__(kThreads) void cut_kernel(Pieces pieces, std::uint32_t rows) {
  const std::int64_t head = thread_index();
  if (head >= pieces.room) return;
  const std::uint32_t* keys = pieces.keys[1] + head;
  if (keys[0] == rows || (head > 0 && keys[-1] == keys[0])) return;
  PieceCounts& counts = *pieces.counts;
  const auto row = static_cast<std::int32_t>(keys[0]);
  const auto length = static_cast<std::int32_t>(run_length(keys, pieces.room - head));
  const std::int32_t count = (length - 1) / kRowsPerPiece + 1;
  Piece* list = pieces.list + (length >= kLarge ? atomicAdd(&counts.large, count)
                                                : pieces.room - 1 - atomicAdd(&counts.small, 1));
  const std::int32_t partial = count > 1 ? atomicAdd(&counts.partials, count) : -1;
  if (count > 1) pieces.long_runs[atomicAdd(&counts.long_runs, 1)] = {row, partial, count};
  for (std::int32_t i = 0; i < count; ++i) {
    const std::int32_t done = i * kRowsPerPiece;
    list[i] = {static_cast<std::int32_t>(head) + done, min(kRowsPerPiece, length - done), row,
               partial + i};
  }
}

}  // namespace

Pieces::Pieces(void* scratch, std::int64_t token_count, std::int64_t width) : room(token_count) {
  const auto take = [&]<class T>(T*& array, std::int64_t size) {
    array = reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(scratch) + bytes);
    bytes += round_up(size * static_cast<std::int64_t>(sizeof(T)), 256);
  };
  take(counts, 1);
  for (std::uint32_t*& array : keys) take(array, room);
  for (std::int32_t*& array : tokens) take(array, room);
  take(list, room);
  take(long_runs, room / kRowsPerPiece);
  take(partials, 2 * (room / kRowsPerPiece) * width);
  sort(*this, nullptr, sort_bytes, 32, {});
  take(for_sort, static_cast<std::int64_t>(sort_bytes));
}

void cut_into_pieces(const VocabGradientArgs& args, const Pieces& pieces, Stream stream) {
  const auto blocks = static_cast<unsigned>(blocks_for(args.ids.count));
  const auto rows = static_cast<std::uint32_t>(args.range.stop - args.range.start);
  key_kernel<<<blocks, kThreads, 0, native(stream)>>>(args, pieces);
  if (rows > 0) {
    std::size_t bytes = pieces.sort_bytes;
    sort(pieces, pieces.for_sort, bytes, static_cast<int>(std::bit_width(rows)), stream);
    cut_kernel<<<blocks, kThreads, 0, native(stream)>>>(pieces, rows);
  }
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace shardstep::cuda
