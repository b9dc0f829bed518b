#include "sharding/zero.hpp"

#include <algorithm>

namespace shardstep {
namespace {

constexpr std::int64_t kBucketBytes = std::int64_t{128} << 20;

// For each bucket, its stretch of the lane.
PieceList stretches_of(const Lanes& lanes) {
  PieceList list;
  for (std::int64_t index = 0; index < lanes.buckets(); ++index) {
    const Interval bytes = lanes.bucket(index);
    list.add({.flat_origin = bytes.start / kFloat32.bytes()}, {0, bytes.size() / kFloat32.bytes()});
    list.end_batch();
  }
  return list;
}

}  // namespace

Lanes::Lanes(const Partition& partition, std::vector<std::int64_t> widths, int world_size)
    : widths_(std::move(widths)), world_size_(world_size) {
  std::vector<std::int64_t> lengths(world_size);
  for (std::size_t tensor = 0; tensor < partition.size(); ++tensor) {
    for (int rank = 0; rank < world_size; ++rank)
      lengths[rank] += room(interval_of(partition[tensor], rank), widths_[tensor]);
  }
  length_ = std::ranges::max(lengths);
  stretch_ =
      std::max<std::int64_t>(std::min(length_, round_up(kBucketBytes / world_size, 256)), 16);
}

Traffic Lanes::traffic() const {
  Traffic total;
  for (std::int64_t index = 0; index < buckets(); ++index)
    total = total + Traffic::parts(bucket(index).size(), world_size_);
  return total;
}

PieceList Lanes::pieces(const Partition& partition, std::optional<int> only) const {
  std::vector<std::vector<std::pair<Piece, Interval>>> by_bucket(buckets());
  std::vector<std::int64_t> offsets(world_size_);
  for (std::size_t tensor = 0; tensor < partition.size(); ++tensor) {
    const std::int64_t width = widths_[tensor];
    for (int rank = only.value_or(0); rank <= only.value_or(world_size_ - 1); ++rank) {
      const Interval held = interval_of(partition[tensor], rank);
      for (std::int64_t start = held.start, at = offsets[rank]; start < held.stop;) {
        const Interval bytes = bucket(at / stretch_);
        const std::int64_t count = std::min(held.stop - start, (bytes.stop - at) / width);
        const std::int64_t place = (only ? 0 : rank * bytes.size()) + at - bytes.start;
        by_bucket[at / stretch_].emplace_back(
            Piece{static_cast<std::int32_t>(tensor), place / width - start},
            Interval{start, start + count});
        start += count;
        at += count * width;
      }
      offsets[rank] += room(held, width);
    }
  }
  PieceList list;
  for (const auto& pieces : by_bucket) {
    for (const auto& [piece, extent] : pieces) list.add(piece, extent);
    list.end_batch();
  }
  return list;
}

Zero::Zero(Device device, Communicator comm, const Partition& partition,
           std::vector<std::int64_t> weight_widths, const Memory& memory, Stream stream)
    : device_(device),
      backend_(&backend_for(device)),
      comm_(std::move(comm)),
      plan_(partition, std::move(weight_widths), comm_.world_size()),
      gradients_(*backend_, plan_.gradients.pieces(partition), stream),
      sums_(*backend_, stretches_of(plan_.gradients), stream),
      own_weights_(*backend_, plan_.weights.pieces(partition, comm_.rank()), stream),
      weights_(*backend_, plan_.weights.pieces(partition), stream),
      // No weight is wider than float32, so the gradients' stretch is the longer.
      stretch_(memory.zeros(device, plan_.gradients.stretch(), stream)),
      bucket_(memory.zeros(device, plan_.gradients.stretch() * comm_.world_size(), stream)) {
  backend_->synchronize(stream);
}

void Zero::reduce(const View* gradients, float* lane, std::optional<Move> move,
                  Stream stream) const {
  for (std::int64_t index = 0; index < plan_.gradients.buckets(); ++index) {
    const Interval bytes = plan_.gradients.bucket(index);
    const Flat out{move ? stretch_.get() : advance(lane, bytes.start),
                   bytes.size() / kFloat32.bytes(), kFloat32, device_};
    gradients_.run(index, {.tensors = gradients, .flat = bucket_.get()}, stream);
    comm_.reduce_scatter({bucket_.get(), out.count * comm_.world_size(), kFloat32, device_}, out,
                         stream);
    if (move) sums_.run(index, {.only = {.data = out.data}, .flat = lane, .move = *move}, stream);
  }
}

void Zero::gather(const View* weights, Stream stream) const {
  for (std::int64_t index = 0; index < plan_.weights.buckets(); ++index) {
    const Flat own{stretch_.get(), plan_.weights.bucket(index).size(), kUInt8, device_};
    own_weights_.run(index, {.tensors = weights, .flat = own.data, .wire = Wire::kOwn}, stream);
    comm_.all_gather(own, {bucket_.get(), own.count * comm_.world_size(), kUInt8, device_}, stream);
    weights_.run(
        index,
        {.tensors = weights, .flat = bucket_.get(), .wire = Wire::kOwn, .move = Move::kScatter},
        stream);
  }
}

}  // namespace shardstep
