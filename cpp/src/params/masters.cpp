// Takes a saved weight and its master to another dtype, by way of float32 values on the host.
#include "base/checks.hpp"
#include "kernels/state_format.hpp"
#include "params/filling.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// Calls `body(format, weight, extra, value)` for each element. `extras` is null if there are none.
void each_master(const Tensor& weights, const Tensor* extras, const Tensor& values, auto body) {
  const auto bits = static_cast<std::uint8_t>(16 + (extras != nullptr ? extras->dtype().bits : 0));
  const Scalar scalar = weights.dtype() == kFloat16 ? Scalar::kFloat16 : Scalar::kBFloat16;
  dispatch_master({scalar, bits}, [&]<class Format>(Format format) {
    using Extra = Format::Extra;
    for (std::int64_t i = 0, size = values.size(); i < size; ++i) {
      Extra none{};
      body(format, static_cast<Format::Weight*>(weights.data())[i],
           extras != nullptr ? static_cast<Extra*>(extras->data())[i] : none,
           static_cast<float*>(values.data())[i]);
    }
  });
}

Tensor joined(const ErrorLabel& label, const State& saved) {
  const Tensor& weights = saved.at(kWeightKey);
  const Tensor* extras = nullptr;
  for (const StateSlot& slot : kFormatSlots) {
    if (slot.kind == StateSlot::Kind::kMaster && slot.completes == weights.dtype() &&
        saved.contains(slot.key)) {
      extras = &saved.at(slot.key);
      check_dtype(label, extras->dtype(), {slot.dtype});
    }
  }
  for (const Tensor* each : {&weights, extras != nullptr ? extras : &weights}) {
    check_device(label, each->view(), Device::cpu());
    check_shape(label, each->view(), Shape{weights.size()});
  }
  if (extras == nullptr) return weights.to(Device::cpu(), kFloat32);
  Tensor values = Tensor::empty(weights.shape(), kFloat32);
  each_master(weights, extras, values,
              []<class Format>(Format, auto weight, auto extra, float& value) {
                // A bfloat16 weight that was set to zero keeps its old remainder, which would be a
                // subnormal.
                if (std::is_same_v<decltype(weight), BFloat16> && widen(weight) == 0) extra = 0;
                value = Format::join(weight, extra);
              });
  return values;
}

}  // namespace

State recast(std::string_view call, const std::string& name, const State& saved, DType dtype,
             std::span<const StateSlot> wanted) {
  const Tensor values = joined({call, "the saved weight", &name}, saved);
  const Tensor weights = values.to(Device::cpu(), dtype);
  for (std::int64_t i = 0, size = values.size(); dtype == kFloat16 && i < size; ++i) {
    if (is_finite(static_cast<float*>(values.data())[i]) &&
        !is_finite(widen(static_cast<Float16*>(weights.data())[i]))) {
      throw ValueError(cat(call, ": ", quote(name), " has values that are too large for float16"));
    }
  }
  State result{{kWeightKey, weights}};
  for (const StateSlot& slot : wanted) {
    if (slot.kind != StateSlot::Kind::kMaster || slot.completes != dtype) continue;
    const Tensor extras = Tensor::empty(values.shape(), slot.dtype);
    each_master(weights, &extras, values,
                []<class Format>(Format, auto& weight, auto& extra, float value) {
                  Format::split(value, weight, extra, {kHalfway});
                });
    result.emplace(slot.key, extras);
  }
  return result;
}

}  // namespace shardstep
