// Float32 sums of gradients over this rank's intervals: an accumulation window, and the place where
// ZeRO's reduction lands.
#pragma once

#include <optional>
#include <vector>

#include "params/param_table.hpp"
#include "sharding/zero.hpp"

namespace shardstep {

class GradAccumulator {
 public:
  // With `zero`, gradients and counts are summed over the ranks. The sums lie where `memory` keeps
  // state.
  GradAccumulator(const ParamTable& params, std::shared_ptr<const Zero> zero, const Memory& memory,
                  Stream stream);

  // Adds the gradients in the table, which the host knows as `given`, or starts from them.
  void add(const View* table, const std::vector<Presence>& given, bool first, Stream stream);
  void add_count(const Count& count, bool first, Stream stream);
  // Sums of zero under a total of `count`. Waits.
  void restart(std::int64_t count, const std::vector<bool>& present, Stream stream);

  View view(std::size_t row) const { return {.data = data() + offsets_[row]}; }
  // The most that this rank has added for it.
  Presence presence(std::size_t row) const { return presence_[row]; }
  const std::int64_t* total_count() const { return counts_.data() + 1; }
  // Once the stream has passed the last add_count.
  std::int64_t read_count() const { return *static_cast<const std::int64_t*>(shown_.get()); }

  // The open window, if micro_batches is not zero.
  std::int64_t micro_batches = 0;
  std::optional<double> loss_scale;  // As fixed_scale gives it.

 private:
  float* data() const { return static_cast<float*>(memory_.get()); }

  Device device_;
  Backend* backend_;
  bool offloaded_;
  std::shared_ptr<const Zero> zero_;
  std::vector<std::int64_t> offsets_;
  std::int64_t bytes_;
  Buffer memory_;
  DeviceArray<std::int64_t> counts_;  // This rank's own, then all ranks'.
  Buffer shown_;                      // The second, for the host.
  Moves moves_;
  std::vector<Presence> presence_;
};

void check_count(const Count& count, Device device);

}  // namespace shardstep
