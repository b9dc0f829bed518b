#include "optimizer/step_tables.hpp"

#include "optimizer/state.hpp"

namespace shardstep {
namespace {

std::vector<std::size_t> first_axes(const ParamTable& params) {
  std::vector<std::size_t> first{0};
  for (const Entry& entry : params.entries())
    first.push_back(first.back() + 2 * entry.weight.shape().size());
  return first;
}

}  // namespace

StepTables::StepTables(Backend& backend, const ParamTable& params, const std::vector<State>& states,
                       std::size_t groups)
    : first_axis_(first_axes(params)),
      axes_(backend, first_axis_.back()),
      gradients_(backend, states.size()),
      whole_weights_(backend, !states.empty() && params.entries()[0].placement == Placement::kZero
                                  ? states.size()
                                  : 0),
      tensors_(backend, states.size()),
      rules_(backend, groups),
      updates_(backend, states.size()) {
  for (std::size_t i = 0; i < states.size(); ++i)
    tensors_.set(i, row_for(params.entries()[i], states[i]));
  set_weights(params);
}

View StepTables::view_of(const TensorView& tensor, std::int64_t start, std::size_t first_axis) {
  const std::vector<Axis> axes = axes_of(tensor);
  for (std::size_t i = 0; i < axes.size(); ++i) axes_.set(first_axis + i, axes[i]);
  return make_view(tensor, start, axes_.data() + first_axis, axes.size());
}

void StepTables::set_weights(const ParamTable& params) {
  for (std::size_t i = 0; i < params.entries().size(); ++i) {
    const Entry& entry = params.entries()[i];
    TensorRow row = tensors_[i];
    row.weight = view_of(entry.weight.view(), entry.offset(), first_axis_[i]);
    if (entry.placement == Placement::kZero)
      whole_weights_.set(i, view_of(entry.weight.view(), 0, first_axis_[i]));
    tensors_.set(i, row);
  }
}

void StepTables::set_gradients(const std::vector<const TensorView*>& gradients,
                               const View& absent) {
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const TensorView* gradient = gradients[i];
    gradients_.set(i, gradient == nullptr
                          ? absent
                          : view_of(*gradient, 0, first_axis_[i] + gradient->shape.size()));
  }
}

void StepTables::set_rules(const std::vector<RuleRow>& rules) {
  for (std::size_t i = 0; i < rules.size(); ++i) rules_.set(i, rules[i]);
}

std::int64_t StepTables::staging_bytes() const {
  return axes_.bytes() + 2 * gradients_.bytes() + whole_weights_.bytes() + tensors_.bytes() +
         rules_.bytes();
}

void StepTables::flush_gradients(Staging& staging) {
  axes_.flush(staging);
  gradients_.flush(staging);
}

void StepTables::flush_rest(Staging& staging) {
  whole_weights_.flush(staging);
  tensors_.flush(staging);
  rules_.flush(staging);
}

}  // namespace shardstep
