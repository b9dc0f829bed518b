// The options that are tensors, which each replay of a CUDA graph is to read again.
#pragma once

#include <array>
#include <deque>

#include "groups.hpp"

namespace shardstep::python {

class ScheduledOptions {
 public:
  void clear();
  // Call it for each group in turn. During a capture it keeps the group's tensors, and returns the
  // options with zeros in their place. Otherwise the host reads them as numbers.
  py::dict take(const RuleSpec& rule, Device device, Importer& importer);
  void show(StepOptions& options);

 private:
  static constexpr std::array kKeys{"lr", "weight_decay", "momentum"};

  std::size_t groups_ = 0;
  std::array<std::vector<std::optional<TensorView>>, kKeys.size()> views_;
  std::deque<Tensor> in_graphs_;
};

}  // namespace shardstep::python
