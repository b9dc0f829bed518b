// What one rank holds of a logical tensor, and what two such regions have in common.
#pragma once

#include <span>
#include <vector>

#include "base/layout.hpp"
#include "base/text.hpp"
#include "shardstep/shard.hpp"

namespace shardstep {

inline std::int64_t size_of(std::span<const std::int64_t> shape) {
  return TensorView{.shape = shape}.size();
}

// An interval of a box's row-major elements. Its own memory holds those, one after another.
class Region {
 public:
  // A box that is one run of the tensor's elements, such as some rows, becomes that interval, so
  // regions that were described in two ways compare equal.
  explicit Region(const Part& part);
  Region(const Shape& shape, Interval interval) : Region({shape, interval.start, interval.stop}) {}

  const Shape& shape() const { return shape_; }  // The tensor's.
  const Box& box() const { return box_; }
  Interval interval() const { return interval_; }
  std::int64_t size() const { return interval_.size(); }
  // Whether the box is all of the tensor.
  bool is_flat() const { return box_.size == shape_; }

  // So many of its elements, from its `first`.
  Region part(std::int64_t first, std::int64_t count) const;
  // Its elements in order, as boxes in the tensor: at most two for each axis.
  std::vector<Box> boxes() const;
  // The shortest run of its own elements that has all those which are in `other` too.
  Interval hull(const Region& other) const;
  // Whether it has all of the other's elements.
  bool covers(const Region& other) const;

  bool operator==(const Region&) const = default;

 private:
  Shape shape_;
  Box box_;
  Interval interval_;
};

// The box and the interval lie within the shape.
void check_part(const ErrorLabel& label, const Part& part);

// Why the regions do not cover their tensor exactly once, as the end of a sentence, if they do not.
std::optional<std::string> tiling_fault(const Shape& shape, std::span<const Region> regions);

// Copies the elements that are in both regions, and waits. Each tensor begins with its region's
// elements; one that is not contiguous has the shape of its region's only box.
void copy_overlap(const Tensor& to, const Region& to_region, const Tensor& from,
                  const Region& from_region);

}  // namespace shardstep
