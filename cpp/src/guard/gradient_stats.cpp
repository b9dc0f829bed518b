#include <cmath>
#include <limits>

#include "base/checks.hpp"
#include "base/norms.hpp"
#include "shardstep/guard.hpp"

namespace shardstep {
namespace {

std::vector<Magnitude> measure_each(const NamedGradients& gradients, float unscale, Stream stream) {
  Backend& backend = backend_for(gradients.front().second.device);
  std::vector<OwnedView> strided;
  std::vector<View> views;
  std::vector<Interval> intervals;
  for (const auto& [name, gradient] : gradients) {
    views.push_back(is_row_major(gradient) ? make_view(gradient, 0, nullptr, 0)
                                           : strided.emplace_back(gradient, stream).get());
    intervals.push_back({0, gradient.size()});
  }
  const DeviceArray<View> table(backend, views, stream);
  const Norms norms(backend, intervals, stream);
  norms.measure(table.data(), {unscale}, stream);
  return norms.totals().read(stream);
}

}  // namespace

GradientStats gradient_stats(const NamedGradients& gradients, double loss_scale, Stream stream) {
  const float unscale = check_loss_scale("gradient_stats", loss_scale);
  GradientStats stats{.tensors = std::ssize(gradients)};
  for (const auto& [name, gradient] : gradients) {
    const ErrorLabel label{"gradient_stats", "gradient", &name};
    check_operand(label, gradient);
    check_device(label, gradient, gradients.front().second.device);
    stats.elements += gradient.size();
  }
  if (stats.elements == 0) return stats;

  const std::vector<Magnitude> magnitudes = measure_each(gradients, unscale, stream);
  Magnitude total{};
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    total.merge(magnitudes[i]);
    if (!is_finite(magnitudes[i].squares)) stats.nonfinite_names.push_back(gradients[i].first);
  }
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  stats.norm = is_finite(total.squares) ? std::sqrt(total.squares) : kInfinity;
  stats.max_abs = is_finite(total.squares) ? total.peak : kInfinity;
  return stats;
}

}  // namespace shardstep
