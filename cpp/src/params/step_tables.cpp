#include "params/step_tables.hpp"

#include <numeric>

namespace shardstep {
namespace {

std::size_t box_axes(const Param& param) {
  return param.format.stochastic() && param.part && param.part->box ? param.shape().size() : 0;
}

std::vector<std::size_t> first_axes(const ParamTable& params) {
  std::vector<std::size_t> first{0};
  for (const Param& param : params.trained())
    first.push_back(first.back() + 2 * param.weight.shape().size() + box_axes(param));
  return first;
}

bool starts_a_quad(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % (4 * sizeof(float)) == 0;
}

// Everything but the weight and its indices.
TensorRow row_for(const Param& param) {
  TensorRow row{.group = static_cast<std::int32_t>(param.group),
                .format = param.format,
                .seed = seed_of(param.name)};
  int array = 0;
  for (const StateSlot& slot : param.slots) {
    void* data = param.state.at(slot.key).data();
    if (slot.kind == StateSlot::Kind::kStep) row.step = static_cast<double*>(data);
    if (slot.kind == StateSlot::Kind::kMaster) row.extra = data;
    if (slot.kind == StateSlot::Kind::kMoment) row.moments[array++] = data;
    if (slot.kind == StateSlot::Kind::kLines) row.lines = static_cast<float*>(data);
    if (slot.by_element()) row.whole_quads &= starts_a_quad(data);
  }
  return row;
}

}  // namespace

StepTables::StepTables(Backend& backend, const ParamTable& params)
    : first_axis_(first_axes(params)),
      axes_(backend, first_axis_.back()),
      gradients_(backend, params.trained().size()),
      whole_weights_(backend,
                     std::ranges::count(params.trained(), Placement::kZero, &Param::placement)),
      tensors_(backend, params.trained().size()),
      rules_(backend, params.rules().size()),
      updates_(backend, params.trained().size()) {
  for (const Param& param : params.trained()) {
    TensorRow row = row_for(param);
    if (param.format.stochastic()) set_indices(param, row);
    tensors_.set(param.row, row);
  }
  set_weights(params);
}

// A logical index is an offset in the whole tensor, as if that were row-major.
void StepTables::set_indices(const Param& param, TensorRow& row) {
  const Region region = param.region();
  const Box& box = region.box();
  const Shape strides = row_major_strides(region.shape());
  const TensorView placed{.shape = box.size, .strides = strides};
  row.indices = view_of(placed, 0, first_axis_[param.row + 1] - box_axes(param));
  row.origin = std::inner_product(strides.begin(), strides.end(), box.offset.begin(), row.origin);
  (row.indices.contiguous() ? row.origin : row.indices.first) += region.interval().start;

  const std::vector<Axis> axes = axes_of(placed);
  std::int64_t offsets = row.origin | row.indices.first;
  if (!axes.empty()) offsets |= axes.front().stride == 1 ? axes.front().size : 1;
  for (std::size_t axis = 1; axis < axes.size(); ++axis) offsets |= axes[axis].stride;
  row.whole_quads &= offsets % 4 == 0;
}

View StepTables::view_of(const TensorView& tensor, std::int64_t start, std::size_t first_axis) {
  const std::vector<Axis> axes = axes_of(tensor);
  for (std::size_t i = 0; i < axes.size(); ++i) axes_.set(first_axis + i, axes[i]);
  return make_view(tensor, start, axes_.data() + first_axis, axes.size());
}

void StepTables::set_weights(const ParamTable& params) {
  for (const Param& param : params.trained()) {
    const std::size_t i = param.row;
    TensorRow row = tensors_[i];
    row.weight = view_of(param.weight.view(), param.offset(), first_axis_[i]);
    if (param.placement == Placement::kZero)
      whole_weights_.set(i, view_of(param.weight.view(), 0, first_axis_[i]));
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
