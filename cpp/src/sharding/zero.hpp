// ZeRO's two exchanges. Each rank's intervals, laid end to end, make its lane; a bucket holds the
// same stretch of every lane, which is what a reduce-scatter and an all-gather want.
#pragma once

#include <vector>

#include "base/memory.hpp"
#include "base/moves.hpp"
#include "comm/traffic.hpp"
#include "sharding/partition.hpp"
#include "shardstep/communicator.hpp"

namespace shardstep {

// Sizes and offsets are in bytes.
class Lanes {
 public:
  // `widths` has each tensor's bytes an element.
  Lanes(const Partition& partition, std::vector<std::int64_t> widths, int world_size);

  std::int64_t length() const { return length_; }
  Traffic traffic() const;  // Of one collective for each bucket.
  std::int64_t stretch() const { return stretch_; }
  std::int64_t buckets() const { return round_up(length_, stretch_) / stretch_; }
  Interval bucket(std::int64_t index) const {
    return {index * stretch_, std::min(length_, (index + 1) * stretch_)};
  }

  // A batch for each bucket: all of it, or one rank's stretch alone.
  PieceList pieces(const Partition& partition, std::optional<int> only = {}) const;
  // The room that an interval takes in its lane.
  static std::int64_t room(Interval interval, std::int64_t width) {
    return round_up(interval.size() * width, 16);
  }

 private:
  std::vector<std::int64_t> widths_;
  int world_size_;
  std::int64_t length_ = 0;
  std::int64_t stretch_;
};

struct ZeroPlan {
  ZeroPlan(const Partition& partition, std::vector<std::int64_t> weight_widths, int world_size)
      : gradients(partition, std::vector(partition.size(), kFloat32.bytes()), world_size),
        weights(partition, std::move(weight_widths), world_size) {}

  Traffic traffic() const { return gradients.traffic() + weights.traffic(); }

  Lanes gradients;
  Lanes weights;
};

class Zero {
 public:
  Zero(Device device, Communicator comm, const Partition& partition,
       std::vector<std::int64_t> weight_widths, const Memory& memory, Stream stream);

  const Communicator& comm() const { return comm_; }
  // The float32 elements that `reduce` writes: this rank's lane, padded to the longest.
  std::int64_t lane_elements() const { return plan_.gradients.length() / kFloat32.bytes(); }

  // Sums whole gradients over the ranks. Without a `move` the sums land in `lane` directly, which
  // must then be device memory.
  void reduce(const View* gradients, float* lane, std::optional<Move> move, Stream stream) const;
  // Hands every rank's intervals of the whole weights to all.
  void gather(const View* weights, Stream stream) const;

 private:
  Device device_;
  Backend* backend_;
  Communicator comm_;
  ZeroPlan plan_;
  Moves gradients_;
  Moves sums_;
  Moves own_weights_;
  Moves weights_;
  Buffer stretch_;
  Buffer bucket_;
};

}  // namespace shardstep
