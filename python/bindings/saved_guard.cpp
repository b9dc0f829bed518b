#include "saved_guard.hpp"

#include <limits>

namespace shardstep::python {

py::dict fields_of(const GuardOptions& options, const Progress& progress) {
  const double scale = options.dynamic_scale ? progress.scale.scale : options.loss_scale;
  py::dict fields("max_grad_norm"_a = options.max_grad_norm,
                  "nonfinite"_a = options.nonfinite == NonFinite::kSkip ? "skip" : "error",
                  "spike_sigmas"_a = options.spike_sigmas, "loss_scale"_a = scale,
                  "skipped_steps"_a = progress.skips.total,
                  "bad_steps_in_a_row"_a = progress.skips.bad_in_a_row);
  if (options.dynamic_scale) fields["good_steps"] = progress.scale.good_steps;
  if (options.spike_sigmas) fields["recent_norms"] = progress.recent_norms;
  if (const auto& window = progress.window) {
    const auto count = window->count >= 0 ? std::optional(window->count) : std::nullopt;
    fields["window"] = py::dict("count"_a = count, "micro_batches"_a = window->micro_batches,
                                "loss_scale"_a = scale);
  }
  return fields;
}

Progress progress_from(const py::object& saved, DynamicScale scale) {
  using Count = std::optional<std::int64_t>;
  Progress progress{.skips = {saved.attr("skipped_steps").cast<std::int64_t>(),
                              saved.attr("bad_steps_in_a_row").cast<std::int64_t>()},
                    .scale = scale};
  if (const Count steps = saved.attr("good_steps").cast<Count>()) {
    const std::int64_t most = std::numeric_limits<std::int32_t>::max();
    progress.scale = {saved.attr("loss_scale").cast<float>(),
                      static_cast<std::int32_t>(std::min(*steps, most))};
  }
  if (const py::object norms = saved.attr("recent_norms"); !norms.is_none())
    progress.recent_norms = norms.cast<std::vector<double>>();
  if (const py::object window = saved.attr("window"); !window.is_none()) {
    progress.window = {window.attr("count").cast<Count>().value_or(-1),
                       window.attr("micro_batches").cast<std::int64_t>()};
  }
  return progress;
}

}  // namespace shardstep::python
