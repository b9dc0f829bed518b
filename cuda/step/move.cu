// Copies between many tensors and one flat buffer.
#include "step/access.cuh"

namespace shardstep::cuda {
namespace {

constexpr int kBlocksPerChunk = 4;

template <class To, class From>
__device__ Quad<To> converted(const Quad<From>& from) {
  Quad<To> to;
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) to[lane] = narrow<To>(widen(from[lane]));
  return to;
}

template <class T, class F, class Place>
__device__ void move_quad(const MoveArgs& args, const Piece& piece, const View& view, Place place) {
  const Place in_tensor = place.map([&](std::int64_t i) { return piece.in_tensor(i); }).in(view);
  const Place in_flat = place.map([&](std::int64_t i) { return piece.flat_origin + i; });
  if (args.move == Move::kScatter) {
    in_tensor.store(view.data, converted<T>(in_flat.template load<F>(args.flat)));
    return;
  }
  auto values =
      converted<float>(view.data != nullptr ? in_tensor.template load<T>(view.data) : Quad<T>{});
  if (args.move == Move::kAdd) {
    const Quad<F> sums = in_flat.template load<F>(args.flat);
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) values[lane] += widen(sums[lane]);
  }
  in_flat.store(args.flat, converted<F>(values));
}

__global__ __launch_bounds__(kThreads, 5) void move_kernel(MoveArgs args) {
  const Chunk chunk = args.chunks.list[blockIdx.x / kBlocksPerChunk];
  const Piece piece = args.piece_of(chunk);
  const View view = args.view_of(piece);
  if (view.data == nullptr && args.move != Move::kGather) return;
  const auto first_quad = static_cast<int>(blockIdx.x % kBlocksPerChunk);
  dispatch(view.scalar, [&]<class T>(T) {
    dispatch(args.flat_scalar(view), [&]<class F>(F) {
      const bool runs = has_runs(chunk) && has_runs<T>(view) &&
                        aligned(static_cast<const F*>(args.flat)) &&
                        (piece.flat_origin | piece.origin | piece.cols | piece.pitch) % 4 == 0;
      dispatch_place(runs, [&]<class Place>(Place) {
#pragma unroll 1
        for (int quad = first_quad; quad < quads_in(chunk); quad += kBlocksPerChunk) {
          move_quad<T, F>(args, piece, view, place_of<Place>(chunk, quad));
        }
      });
    });
  });
}

}  // namespace

void CudaBackend::move(const MoveArgs& args, Stream stream) {
  launch(move_kernel, args.chunks.count * kBlocksPerChunk, args, stream);
}

}  // namespace shardstep::cuda
