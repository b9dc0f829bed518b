// One record for each parameter, and the checks that its tensors are fit for training.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/memory.hpp"
#include "params/slots.hpp"
#include "sharding/partition.hpp"
#include "sharding/region.hpp"
#include "shardstep/optimizer.hpp"

namespace shardstep {

enum class Placement : std::uint8_t { kWhole, kZero, kShard };

struct Param : Parameter {
  static constexpr std::size_t kNoRow = ~std::size_t{0};

  std::size_t group = 0;
  std::size_t row = kNoRow;  // In the device's tables. A repeat has that of its first listing.
  Placement placement = Placement::kWhole;
  Interval interval{};  // What this rank updates, and keeps state for.
  Bounds bounds{};      // Under ZeRO, every rank's interval.
  StateFormat format{};
  std::vector<StateSlot> slots{};
  Shape lines{};  // The shape of a slot of kind kLines.

  // Of the logical tensor.
  const Shape& shape() const { return part ? part->shape : weight.shape(); }
  std::int64_t size() const { return TensorView{.shape = shape()}.size(); }
  Region region() const { return part ? Region(*part) : Region(shape(), interval); }
  // Where the interval starts in `weight`.
  std::int64_t offset() const { return placement == Placement::kZero ? interval.start : 0; }
};

class ParamTable {
 public:
  // Checks names, devices and weights, and that no two of them overlap.
  ParamTable(std::string_view call, std::vector<Group> groups);

  // Without weights it is the one that frozen parameters claim.
  Device device() const { return device_.value_or(idle_device_); }
  bool has_weights() const { return device_.has_value(); }
  const std::vector<Rule>& rules() const { return rules_; }  // For each group.
  // By row.
  std::span<Param> trained() { return {params_.data(), rows_}; }
  std::span<const Param> trained() const { return {params_.data(), rows_}; }
  // The frozen ones and the repeats.
  std::span<const Param> others() const { return std::span(params_).subspan(rows_); }
  std::vector<std::string> names() const;  // By row.
  Partition partition() const;             // Likewise.

  // A listing is a position among all the groups' parameters.
  std::size_t listings() const { return listed_.size(); }
  const Param& listed(std::size_t listing) const { return params_[listed_[listing]]; }
  std::size_t listing_of(std::string_view call, const std::string& name) const;
  // For a repeat, the record of the tensor that it repeats.
  Param& find(std::string_view call, const std::string& name);
  // With their present weights and state, to build another table from.
  std::vector<Group> groups() const;

  // Takes ZeRO's intervals, and that rank's as its own.
  void place(Partition partition, int rank);
  // Takes the other's weights, unless that changes which tensors repeat others.
  bool take_weights(const ParamTable& other);

  // Checks the gradients, and sets `matched` to each row's, or to null if it has none or is empty.
  void match(std::string_view call, Gradients gradients,
             std::vector<const TensorView*>& matched) const;
  // Refuses a matched gradient that lies in a weight's memory.
  void check_apart_from(const std::vector<const TensorView*>& gradients) const;

 private:
  struct Occupied {
    Extent extent;
    std::size_t row;
  };

  void check_apart(std::string_view call);

  std::optional<Device> device_;
  Device idle_device_;
  std::vector<Rule> rules_;
  std::vector<Param> params_;  // The trained ones first.
  std::size_t rows_ = 0;
  std::vector<std::size_t> listed_;  // Each listing's place in params_.
  std::unordered_map<std::string, std::size_t> listings_;
  std::vector<Occupied> occupied_;  // The trained weights, by address.
};

// Collective. ZeRO's intervals depend on what is trained now and on nothing earlier, so that a
// restarted job has the same ones. When that changes, this moves the given state to its new ranks.
void transfer_state(std::string_view call, ParamTable& params, const Communicator& comm,
                    const Memory& memory, Stream stream);

struct StateRequest {
  const Memory& memory;
  // The state is from other options, so it may be for other lines, and then starts afresh.
  bool carried_over;
  std::int64_t host_bytes_beside;  // Under offload, the host must have room for these too.
  Stream stream;
};

// Leaves each trained parameter with the state of its slots: what it was given, where that can be
// used in place, and new memory for the rest. That is one allocation, unless it is borrowed.
void allocate_state(std::string_view call, ParamTable& params, const StateRequest& request);

}  // namespace shardstep
