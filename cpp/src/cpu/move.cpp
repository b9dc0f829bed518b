#include "cpu/access.hpp"
#include "cpu/cpu_backend.hpp"

namespace shardstep::cpu {
namespace {

void move_span(Move move, const View& tensor, Span in_tensor, const View& flat, Span in_flat) {
  Block buffer{};
  if (move == Move::kScatter) {
    write(tensor, in_tensor, read(flat, in_flat, buffer));
    return;
  }
  const float* values = tensor.data != nullptr ? read(tensor, in_tensor, buffer) : buffer.data();
  if (move == Move::kGather) {
    write(flat, in_flat, values);
    return;
  }
  if (usable_in_place(flat)) {
    float* sums = in_place(flat, in_flat);
    for (int i = 0; i < in_flat.count; ++i) sums[i] += values[i];
    return;
  }
  Block sums;
  read(flat, in_flat, sums);
  for (int i = 0; i < in_flat.count; ++i) sums[i] += values[i];
  write(flat, in_flat, sums.data());
}

SHARDSTEP_VECTORISED void move_chunk(const MoveArgs& args, std::int64_t index) {
  const Chunk& chunk = args.chunks.list[index];
  const Piece piece = args.piece_of(chunk);
  const View tensor = args.view_of(piece);
  const View flat{.data = args.flat, .scalar = args.flat_scalar(tensor)};
  if (tensor.data == nullptr && args.move != Move::kGather) return;
  const std::int64_t end = chunk.begin + chunk.count;
  for (std::int64_t i = chunk.begin; i < end;) {
    const std::int64_t unbroken =
        piece.pitch == piece.cols ? kBlockSize : piece.cols - i % piece.cols;
    const auto count = static_cast<int>(std::min({unbroken, end - i, std::int64_t{kBlockSize}}));
    move_span(args.move, tensor, {piece.in_tensor(i), count}, flat, {piece.flat_origin + i, count});
    i += count;
  }
}

}  // namespace

void CpuBackend::move(const MoveArgs& args, Stream /*stream*/) { each_chunk(args, move_chunk); }

void CpuBackend::retarget(const RetargetArgs& args, Stream /*stream*/) {
  for (std::int64_t index = 0; index < args.count; ++index) retarget_row(args, index);
}

}  // namespace shardstep::cpu
