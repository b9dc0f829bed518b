// The part of a logical tensor that a rank holds: a box, or an interval of its row-major elements.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "shardstep/communicator.hpp"
#include "shardstep/tensor.hpp"

namespace shardstep {

// An offset and a size on each axis.
struct Box {
  Shape offset;
  Shape size;

  bool operator==(const Box&) const = default;
};

// Says that a contiguous tensor begins with the elements [start, stop) of one of `shape`. Whatever
// follows them is padding. With a box, they count the box's own elements, in row-major order.
struct Part {
  Shape shape;
  std::int64_t start = 0;
  std::int64_t stop = 0;
  std::optional<Box> box{};

  bool operator==(const Part&) const = default;
};

struct Shard {
  Tensor local;
  Part part;

  // `local`, which is dense in any stride order, lies at `offset` in a tensor of `shape`.
  static Shard box(Tensor local, Shape shape, Shape offset);
};

// Equal slots for every rank, cut at the end of the tensor. Its calls wait for their work.
class FlatLayout {
 public:
  FlatLayout(Shape shape, int world_size);

  const Shape& shape() const { return shape_; }
  int world_size() const { return world_size_; }
  std::int64_t slots() const { return (size_ + world_size_ - 1) / world_size_; }
  std::pair<std::int64_t, std::int64_t> range(int rank) const;

  // A copy of the rank's part, padded with zeros.
  Shard partition(const Tensor& full, int rank, Stream stream = {}) const;
  // Collective: the whole tensor, from each rank's `slots()` elements.
  Tensor gather(const Tensor& local, const Communicator& comm, Stream stream = {}) const;
  // One shard of another world size, from all of this layout's in rank order.
  Shard repartition(const std::vector<Tensor>& shards, int new_rank, int new_world_size,
                    Stream stream = {}) const;

 private:
  Shard blank(int rank, const Tensor& like, Stream stream) const;

  Shape shape_;
  std::int64_t size_;
  int world_size_;
};

}  // namespace shardstep
