#include "guard/drift_watch.hpp"

#include <array>
#include <bit>

#include "base/text.hpp"

namespace shardstep {
namespace {

// By Drift.
constexpr std::array kOptions{
    "lr", "weight_decay", "betas, momentum, eps or a flag",
    "spike_sigmas or its recent norms, max_grad_norm, loss_scale or nonfinite"};

// The count keeps messages distinct: Python shows a repeated warning only once.
std::string so_far(std::int64_t steps) {
  return cat(" (in ", steps, steps == 1 ? " step" : " steps", " so far)");
}

}  // namespace

void DriftWatch::observe(Report::Outcome& step, std::vector<std::string>& warnings) {
  const Reason reason = step.decision().reason;
  const std::vector<Finding> findings = step.findings();
  std::vector<std::string> replicas;
  std::optional<std::size_t> drifted;
  for (std::size_t i = 0; i < findings.size(); ++i) {
    if (findings[i].copies_differ && reason == Reason::kNone) replicas.push_back(step.names()[i]);
    if (findings[i].drifts != 0 && !drifted) drifted = i;
  }
  if (!replicas.empty() && is_power_of_ten(++unlike_replicas_)) {
    warnings.push_back(cat("shardstep: the gradient of ", quote_some(replicas),
                           " differs between ranks that hold the same elements",
                           so_far(unlike_replicas_),
                           ", so their weights drift apart. All-reduce it before the step, or, if "
                           "each rank has a parameter of its own, put the rank in its name"));
  }
  if (drifted && is_power_of_ten(++unlike_options_)) {
    const int kind = std::countr_zero(findings[*drifted].drifts);
    const bool of_guard = kind == static_cast<int>(Drift::kGuard);
    warnings.push_back(cat("shardstep: ", kOptions.at(kind), " differs between the ranks",
                           of_guard ? "" : " that share " + quote(step.names()[*drifted]),
                           so_far(unlike_options_),
                           ". Make each change, and step the scheduler, on every rank"));
  }
}

}  // namespace shardstep
