// Cutting intervals into chunks, and the memory in which their norms are summed.
#pragma once

#include <vector>

#include "base/layout.hpp"
#include "base/table.hpp"

namespace shardstep {

// The chunks of a list of items, in device memory. Item i covers `items[i]`, which may be empty.
class ChunkList {
 public:
  // With `labels`, the chunks of item i name the row labels[i].
  ChunkList(Backend& backend, const std::vector<Interval>& items, Stream stream,
            std::span<const std::int32_t> labels = {});

  Chunks all() const { return of_items(0, bounds_.size() - 1); }
  Chunks of_items(std::size_t begin, std::size_t end) const {
    return {chunks_.data() + bounds_[begin], bounds_[end] - bounds_[begin]};
  }
  // Item i has the chunks from bounds()[i] up to bounds()[i + 1].
  const std::vector<std::int64_t>& bounds() const { return bounds_; }

 private:
  std::vector<std::int64_t> bounds_;
  DeviceArray<Chunk> chunks_;
};

// A kernel writes one partial for each chunk, and fold makes one total for each item.
class Norms {
 public:
  Norms(Backend& backend, const std::vector<Interval>& items, Stream stream);
  // Total i is that of the items from `groups[i]` to `groups[i + 1]`. Later items are left out.
  Norms(Backend& backend, const std::vector<Interval>& items,
        const std::vector<std::size_t>& groups, Stream stream);

  const ChunkList& chunks() const { return chunks_; }
  Magnitude* partials() const { return partials_.data(); }
  const DeviceArray<Magnitude>& totals() const { return totals_; }

  const std::int64_t* bounds() const { return bounds_.data(); }  // Each total's first chunk.

  void fold(Stream stream) const { fold(0, totals_.size(), stream); }
  void fold(std::size_t begin, std::size_t end, Stream stream) const;  // Only these totals.
  // The partials of some items, whose gradients `args` has.
  void measure(std::size_t begin, std::size_t end, MeasureArgs args, Stream stream) const;
  // Both passes, where the items are the gradients themselves.
  void measure(const View* gradients, Unscale unscale, Stream stream) const;

 private:
  Backend* backend_;
  ChunkList chunks_;
  DeviceArray<std::int64_t> bounds_;
  DeviceArray<Magnitude> partials_;
  DeviceArray<Magnitude> totals_;
};

}  // namespace shardstep
