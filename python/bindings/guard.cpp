#include "dlpack.hpp"

namespace shardstep::python {
namespace {

// A property of a report, which lets other threads run while it waits for the step.
template <class Read>
auto waiting(Read read) {
  return [read](const Report& report) {
    without_gil([&] { report.wait(); });
    return std::invoke(read, report);
  };
}

std::optional<std::string> reason_of(const Report& report) {
  return report.skipped() ? std::optional(to_string(report.reason())) : std::nullopt;
}

py::dict norms_of(const Report& report) { return py::cast(report.grad_norms()); }

auto tracked(std::optional<Report::Norms> (Report::*read)() const) {
  return waiting([read](const Report& report) -> std::optional<py::dict> {
    const std::optional<Report::Norms> norms = (report.*read)();
    return norms ? std::optional<py::dict>(py::cast(*norms)) : std::nullopt;
  });
}

using Names = std::vector<std::string>;
using ReportState = std::tuple<std::uint8_t, std::optional<double>, double, Names, Report::Norms,
                               std::optional<Report::Norms>, std::optional<Report::Norms>>;
using StatsState = std::tuple<double, double, Names, std::int64_t, std::int64_t>;

py::object report_state(const Report& report) {
  without_gil([&] { report.wait(); });
  return py::cast(ReportState{static_cast<std::uint8_t>(report.reason()), report.grad_norm(),
                              report.clip(), report.nonfinite_names(), report.grad_norms(),
                              report.update_norms(), report.weight_norms()});
}

// A pickle may end before the tracked norms.
Report report_from(const py::object& state) {
  py::list items(state);
  while (items.size() < std::tuple_size_v<ReportState>) items.append(py::none());
  const auto [reason, norm, clip, names, norms, updates, weights] = items.cast<ReportState>();
  return detail::report_of(Reason{reason}, norm, clip, names, norms, updates, weights);
}

StatsState stats_state(const GradientStats& stats) {
  return {stats.norm, stats.max_abs, stats.nonfinite_names, stats.elements, stats.tensors};
}

GradientStats stats_from(const StatsState& state) {
  const auto& [norm, max_abs, names, elements, tensors] = state;
  return {norm, max_abs, names, elements, tensors};
}

// What pickle does from protocol 2 on. Under the earlier ones pybind11 would end the process.
py::tuple reduce(const py::object& self) {
  return py::make_tuple(py::module_::import("copyreg").attr("__newobj__"),
                        py::make_tuple(py::type::of(self)), self.attr("__getstate__")());
}

GradientStats measure(const std::vector<std::pair<std::string, py::object>>& gradients,
                      const py::object& loss_scale, const py::object& stream) {
  const GuardOptions guard = guard_from("gradient_stats", py::dict("loss_scale"_a = loss_scale));
  if (guard.dynamic_scale)
    throw TypeError(
        "gradient_stats: loss_scale is 'dynamic', expected a number, such as an optimizer's");
  Importer importer("gradient_stats", stream);
  NamedGradients views;
  for (const auto& [name, gradient] : gradients) {
    views.emplace_back(name, importer.borrow(gradient, {"gradient of", &name}, Use::kRead));
  }
  return importer.run([&](Stream on) { return gradient_stats(views, guard.loss_scale, on); });
}

}  // namespace

void bind_guard(py::module_& module) {
  py::class_<Report> report(
      module, "Report",
      "What one step did. Reading it waits for that step, and it stays right after later ones.");
  report
      .def_property_readonly("skipped", waiting(&Report::skipped),
                             "Whether the step changed nothing.")
      .def_property_readonly(
          "reason", waiting(reason_of),
          "'requested', 'mismatch', 'empty', 'nonfinite', 'overflow', 'spike' or None.")
      .def_property_readonly("grad_norm", waiting(&Report::grad_norm),
                             "The unscaled norm before clipping; None if values played no part.")
      .def_property_readonly("clip", waiting(&Report::clip),
                             "The factor that clipping applied; 1 on a skip.")
      .def_property_readonly("nonfinite_names", waiting(&Report::nonfinite_names),
                             "The tensors whose gradients caused the skip.")
      .def_property_readonly("grad_norms", waiting(norms_of),
                             "Each trained tensor's gradient norm; 0 without a gradient.")
      .def_property_readonly("update_norms", tracked(&Report::update_norms),
                             "The norm of each master weight's change; None unless it was tracked.")
      .def_property_readonly(
          "weight_norms", tracked(&Report::weight_norms),
          "Each master weight's norm after the step; None unless it was tracked.")
      .def(py::pickle(&report_state, &report_from))
      .def("__reduce__", reduce)
      .def("__repr__", repr_of({"skipped", "reason", "grad_norm", "clip", "nonfinite_names"}));
  report.attr("__module__") = "shardstep";

  py::class_<GradientStats> stats(module, "GradientStats",
                                  "The guard's measurements of some gradients.");
  stats
      .def_readonly("norm", &GradientStats::norm,
                    "The 2-norm over all of them; inf if any value is not finite.")
      .def_readonly("max_abs", &GradientStats::max_abs,
                    "The largest magnitude; inf if any value is not finite.")
      .def_readonly("nonfinite_names", &GradientStats::nonfinite_names,
                    "Those that hold a NaN or an infinity.")
      .def_readonly("elements", &GradientStats::elements, "How many elements were measured.")
      .def_readonly("tensors", &GradientStats::tensors, "How many tensors were measured.")
      .def(py::pickle(&stats_state, &stats_from))
      .def("__reduce__", reduce)
      .def("__repr__", repr_of({"norm", "max_abs", "nonfinite_names", "elements", "tensors"}));
  stats.attr("__module__") = "shardstep";

  module.def("gradient_stats", measure);
}

}  // namespace shardstep::python
