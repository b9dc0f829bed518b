#include "sharding/region.hpp"

#include <algorithm>
#include <numeric>

#include "base/checks.hpp"
#include "base/copy.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// Where an index of the tensor falls in memory that holds `box` with these strides.
std::int64_t position(const Shape& index, const Box& box, const Shape& strides) {
  std::int64_t at = 0;
  for (std::size_t axis = 0; axis < index.size(); ++axis)
    at += (index[axis] - box.offset[axis]) * strides[axis];
  return at;
}

bool is_one_run(const Box& box, const Shape& shape) {
  std::size_t axis = 0;
  while (axis < shape.size() && box.size[axis] == 1) ++axis;
  for (++axis; axis < shape.size(); ++axis) {
    if (box.size[axis] != shape[axis]) return false;
  }
  return true;
}

std::optional<Box> common(const Box& a, const Box& b) {
  Box both = a;
  for (std::size_t axis = 0; axis < a.size.size(); ++axis) {
    const Interval shared = overlap({a.offset[axis], a.offset[axis] + a.size[axis]},
                                    {b.offset[axis], b.offset[axis] + b.size[axis]});
    if (shared.size() == 0) return std::nullopt;
    both.offset[axis] = shared.start;
    both.size[axis] = shared.size();
  }
  return both;
}

// Calls `body(shared, own, other)` for each box that lies in a box of both regions.
void each_overlap(const Region& a, const Region& b, const auto& body) {
  const std::vector<Box> others = b.boxes();
  for (const Box& own : a.boxes()) {
    for (const Box& other : others) {
      if (const std::optional<Box> shared = common(own, other)) body(*shared, own, other);
    }
  }
}

Tensor view_of(const Tensor& tensor, const Region& region, const Box& own, const Box& wanted) {
  Shape strides = tensor.strides();
  std::int64_t at = 0;
  if (is_row_major(tensor.view())) {
    strides = row_major_strides(region.box().size);
    at = position(wanted.offset, region.box(), strides) - region.interval().start;
  } else {
    at = position(wanted.offset, own, strides);
  }
  return Tensor({advance(tensor.data(), at * tensor.dtype().bytes()), tensor.dtype(),
                 tensor.device(), wanted.size, strides, tensor.read_only()});
}

void check_holds(const Tensor& tensor, const Region& region) {
  const std::vector<Box> boxes = region.boxes();
  const bool fits = is_row_major(tensor.view())
                        ? tensor.size() >= region.size()
                        : boxes.empty() || (boxes.size() == 1 && boxes[0].size == tensor.shape());
  if (!fits)
    throw ValueError(cat("a tensor of shape ", shape_text(tensor.shape()), " is no region"));
}

// Give each coordinate a random value, and a box the product over its axes of the differences
// between the values at its ends. That is additive, so boxes that tile another sum to its number,
// and others do so with a chance of about 2^-55. Comparing all pairs would take a million steps
// for a thousand ranks.
constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61U) - 1;

std::uint64_t fingerprint(const Box& box) {
  __extension__ using Wide = unsigned __int128;
  Wide product = 1;
  for (std::size_t axis = 0; axis < box.size.size(); ++axis) {
    const auto value = [&](std::int64_t coordinate) {
      std::uint64_t bits = (static_cast<std::uint64_t>(coordinate) << 6U) + axis;
      for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 31U)) * 0x9E3779B97F4A7C15U;
      return bits % kPrime;
    };
    const std::int64_t start = box.offset[axis];
    product = product * (value(start + box.size[axis]) + kPrime - value(start)) % kPrime;
  }
  return static_cast<std::uint64_t>(product);
}

std::optional<std::string> gap_or_overlap(std::span<const Region> flat, std::int64_t size) {
  std::vector<Interval> intervals;
  for (const Region& region : flat) intervals.push_back(region.interval());
  std::ranges::sort(intervals, {}, &Interval::start);
  intervals.push_back({size, size + 1});
  std::int64_t end = 0;
  for (const Interval& each : intervals) {
    if (each.size() == 0) continue;
    if (each.start > end) return cat("no rank has its elements ", end, " to ", each.start);
    if (each.start < end) return cat("they overlap from its element ", each.start);
    end = each.stop;
  }
  return std::nullopt;
}

}  // namespace

Region::Region(const Part& part)
    : shape_(part.shape), box_{Shape(shape_.size()), shape_}, interval_{part.start, part.stop} {
  if (size() == 0) {
    interval_ = {};
  } else if (part.box && is_one_run(*part.box, shape_)) {
    const std::int64_t first = position(part.box->offset, box_, row_major_strides(shape_));
    interval_ = {first + part.start, first + part.stop};
  } else if (part.box) {
    box_ = *part.box;
  }
}

Region Region::part(std::int64_t first, std::int64_t count) const {
  return Region({shape_, interval_.start + first, interval_.start + first + count, box_});
}

std::vector<Box> Region::boxes() const {
  const Shape strides = row_major_strides(box_.size);
  std::vector<Box> found;
  for (std::int64_t at = interval_.start; at < interval_.stop; at += size_of(found.back().size)) {
    // The largest box that starts here: whole steps along the outermost axis that allows one.
    Box& next = found.emplace_back(box_);
    for (std::size_t axis = 0; axis < strides.size(); ++axis) {
      const std::int64_t index = at / strides[axis] % box_.size[axis];
      const std::int64_t steps =
          at % strides[axis] == 0 ? (interval_.stop - at) / strides[axis] : 0;
      next.offset[axis] += index;
      next.size[axis] = std::clamp<std::int64_t>(steps, 1, box_.size[axis] - index);
      if (steps > 0) break;
    }
  }
  return found;
}

Interval Region::hull(const Region& other) const {
  const Shape strides = row_major_strides(box_.size);
  std::optional<Interval> found;
  each_overlap(*this, other, [&](const Box& shared, const Box&, const Box&) {
    const std::int64_t first = position(shared.offset, box_, strides) - interval_.start;
    std::int64_t last = first;
    for (std::size_t axis = 0; axis < strides.size(); ++axis)
      last += (shared.size[axis] - 1) * strides[axis];
    const Interval before = found.value_or(Interval{first, last + 1});
    found = {std::min(before.start, first), std::max(before.stop, last + 1)};
  });
  return found.value_or(Interval{});
}

bool Region::covers(const Region& other) const {
  if (*this == other) return true;
  if (shape_ != other.shape_) return false;
  std::int64_t count = 0;
  each_overlap(*this, other,
               [&](const Box& shared, const Box&, const Box&) { count += size_of(shared.size); });
  return count == other.size();
}

void check_part(const ErrorLabel& label, const Part& part) {
  std::int64_t size = checked_size(label, part.shape);
  if (part.box) {
    const auto& [offset, sizes] = *part.box;
    bool within = offset.size() == part.shape.size() && sizes.size() == part.shape.size();
    for (std::size_t axis = 0; within && axis < offset.size(); ++axis) {
      within =
          offset[axis] >= 0 && sizes[axis] >= 0 && sizes[axis] <= part.shape[axis] - offset[axis];
    }
    if (!within) {
      throw ValueError(cat(label, " is a box of shape ", shape_text(sizes), " at ",
                           shape_text(offset), ", expected one within ", shape_text(part.shape)));
    }
    size = size_of(sizes);
  }
  if (part.start < 0 || part.start > part.stop || part.stop > size) {
    throw ValueError(cat(label, " is a shard from ", part.start, " to ", part.stop,
                         ", expected an interval within its ", size, " elements"));
  }
}

std::optional<std::string> tiling_fault(const Shape& shape, std::span<const Region> regions) {
  const std::int64_t size = size_of(shape);
  if (std::ranges::all_of(regions, &Region::is_flat)) return gap_or_overlap(regions, size);
  std::int64_t held = 0;
  std::uint64_t sum = 0;
  for (const Region& region : regions) {
    held += region.size();
    if (held > size) return "they overlap";
    for (const Box& box : region.boxes()) sum = (sum + fingerprint(box)) % kPrime;
  }
  if (held < size) return cat("they have only ", held, " of its ", size, " elements");
  if (sum != fingerprint({Shape(shape.size()), shape})) return "they overlap, and leave a gap";
  return std::nullopt;
}

void copy_overlap(const Tensor& to, const Region& to_region, const Tensor& from,
                  const Region& from_region) {
  check_holds(to, to_region);
  check_holds(from, from_region);
  if (to_region.shape() != from_region.shape() || to.dtype() != from.dtype() || to.read_only())
    throw ValueError("expected regions of one tensor, and a target that can be written");
  each_overlap(to_region, from_region, [&](const Box& shared, const Box& own, const Box& other) {
    copy_elements(view_of(to, to_region, own, shared), view_of(from, from_region, other, shared),
                  {});
  });
}

}  // namespace shardstep
