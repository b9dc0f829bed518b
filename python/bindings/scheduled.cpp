#include "scheduled.hpp"

#include "rules/registry.hpp"

namespace shardstep::python {

void ScheduledOptions::clear() {
  groups_ = 0;
  for (auto& views : views_) views.clear();
}

py::dict ScheduledOptions::take(const RuleSpec& rule, Device device, Importer& importer) {
  py::dict options = rule.second;
  ++groups_;
  for (std::size_t i = 0; i < kKeys.size(); ++i) {
    const char* key = kKeys.at(i);
    const py::handle value = PyDict_GetItemString(options.ptr(), key);
    if (!value || PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()) ||
        !py::hasattr(value, "__dlpack__") || !is_capturing(device, importer.streams().chosen()) ||
        !has_rate(rule_from(importer.call(), rule.first, {}), key)) {
      continue;
    }
    const Tensor tensor = importer.own(value, {key}, Use::kRead).tensor;
    // The step refuses an lr that is not on the GPU. The other two count as numbers then.
    if (i > 0 && !tensor.device().is_cuda()) continue;
    views_.at(i).resize(groups_);
    views_.at(i).back() = in_graphs_.emplace_back(tensor).view();
    options = py::dict(options | py::dict(py::arg(key) = 0));
  }
  return options;
}

void ScheduledOptions::show(StepOptions& options) {
  for (auto& views : views_) views.resize(views.empty() ? 0 : groups_);
  options.rates = views_[0];
  options.weight_decays = views_[1];
  options.momenta = views_[2];
}

}  // namespace shardstep::python
