// The tables through which kernels find every tensor, kept in step with the host.
#pragma once

#include <vector>

#include "base/table.hpp"
#include "params/param_table.hpp"

namespace shardstep {

class StepTables {
 public:
  StepTables(Backend& backend, const ParamTable& params);

  void set_weights(const ParamTable& params);
  // Each from its first element, with `absent` for a null one.
  void set_gradients(const std::vector<const TensorView*>& gradients, const View& absent = {});
  void set_gradient(std::size_t row, const View& view) { gradients_.set(row, view); }
  void set_rules(const std::vector<RuleRow>& rules);

  // The most that two flushes of the gradients and one of the rest take from one Staging.
  std::int64_t staging_bytes() const;
  // What measuring needs goes first, so that the device can start while the rest is sent.
  void flush_gradients(Staging& staging);
  void flush_rest(Staging& staging);

  Tables tables() const { return {gradients_.data(), tensors_.data(), updates_.data()}; }
  // Under ZeRO: the weights from their first element, not from their interval's.
  const View* whole_weights() const { return whole_weights_.data(); }
  const RuleRow* rules() const { return rules_.data(); }
  Update* updates() const { return updates_.data(); }

  // The host's copies.
  const RuleRow& rule(std::size_t group) const { return rules_[group]; }
  const TensorRow& tensor(std::size_t row) const { return tensors_[row]; }
  const View& gradient(std::size_t row) const { return gradients_[row]; }

 private:
  View view_of(const TensorView& tensor, std::int64_t start, std::size_t first_axis);
  void set_indices(const Param& param, TensorRow& row);

  // Each row has room for the axes of its weight and then of its gradient, whatever their
  // strides, and last for those of its box.
  std::vector<std::size_t> first_axis_;
  Table<Axis> axes_;
  Table<View> gradients_;
  Table<View> whole_weights_;
  Table<TensorRow> tensors_;
  Table<RuleRow> rules_;
  DeviceArray<Update> updates_;
};

}  // namespace shardstep
