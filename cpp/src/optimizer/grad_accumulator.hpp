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
  // `zero` is null unless gradients are to be reduced over the ranks.
  GradAccumulator(const ParamTable& params, const Zero* zero, Stream stream);

  // Adds the gradients in the table, which the host knows as `given`, or starts from them.
  void add(const View* table, const std::vector<const TensorView*>& given, bool first,
           const Zero* zero, Stream stream);
  void add_count(const Count& count, bool first, const Communicator* summed_over, Stream stream);
  // Sums of zero under a total of `count`, which is this rank's `own` or another's. Waits.
  void restart(std::int64_t count, bool own, std::vector<bool> present, Stream stream);

  View view(std::size_t entry) const { return {.data = memory_.data() + offsets_[entry]}; }
  // Whether this rank has added a gradient for it.
  bool present(std::size_t entry) const { return present_[entry]; }
  const std::int64_t* total_count() const { return counts_.data() + 1; }
  // Once the stream has passed the last add_count.
  std::int64_t read_count() const { return *static_cast<const std::int64_t*>(shown_.get()); }

  // The open window, if micro_batches is not zero.
  std::int64_t micro_batches = 0;
  std::optional<double> loss_scale;  // As fixed_scale gives it.

 private:
  Device device_;
  Backend* backend_;
  std::vector<std::int64_t> offsets_;
  DeviceArray<float> memory_;
  DeviceArray<std::int64_t> counts_;  // This rank's own, then all ranks'.
  Buffer shown_;                      // The second, for the host.
  Moves moves_;
  std::vector<bool> present_;
};

void check_count(const Count& count, Device device);

}  // namespace shardstep
