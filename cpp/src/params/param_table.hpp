// Which listed parameters are trained, once each, and whether their tensors are fit for it.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "sharding/partition.hpp"
#include "shardstep/optimizer.hpp"

namespace shardstep {

enum class Placement : std::uint8_t { kWhole, kZero, kShard };

// A trained tensor. Its position among the entries is its row in every table.
struct Entry {
  std::string name;
  Tensor weight;      // As given: a shard, or the whole.
  Shape shape;        // Of the logical tensor.
  Interval interval;  // What this rank updates, and keeps state for.
  Placement placement;
  std::size_t group;
  std::size_t listing;  // Its position among all the groups' parameters.

  std::int64_t size() const { return TensorView{.shape = shape}.size(); }
  // Where the interval starts in `weight`.
  std::int64_t offset() const { return placement == Placement::kZero ? interval.start : 0; }
};

class ParamTable {
 public:
  static constexpr std::size_t kNoEntry = ~std::size_t{0};

  // Checks names, devices and weights.
  ParamTable(std::string_view call, const std::vector<Group>& groups);

  Device device() const { return device_; }
  const std::vector<Entry>& entries() const { return entries_; }
  // For each listing: its entry, the entry of the tensor that it repeats, or kNoEntry if frozen.
  const std::vector<std::size_t>& entry_of() const { return entry_of_; }
  std::vector<std::string> names() const;  // Of the entries.
  std::size_t listing_of(std::string_view call, const std::string& name) const;

  // Gives each entry this rank's interval under ZeRO.
  void shard_state(const Partition& partition, int rank);

  // Checks the gradients, and sets `matched` to each entry's, or to null if it has none or is
  // empty.
  void match(std::string_view call, Gradients gradients,
             std::vector<const TensorView*>& matched) const;

  // Refuses a matched gradient that lies in a weight's memory.
  void check_apart_from(const std::vector<const TensorView*>& gradients) const;

 private:
  struct Region {
    Extent extent;
    std::size_t entry;
  };

  void check_apart(std::string_view call);
  void check_gradient(std::string_view call, const Entry& entry, const TensorView& gradient) const;

  Device device_;
  std::vector<Entry> entries_;
  std::vector<std::size_t> entry_of_;
  std::unordered_map<std::string, std::size_t> listings_;
  std::vector<Region> regions_;  // The trained weights, by address.
};

}  // namespace shardstep
