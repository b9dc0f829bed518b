#include "guard/idle_watch.hpp"

#include "base/text.hpp"

namespace shardstep {
namespace {

constexpr std::string_view kReplaced =
    "load_state_dict(assign=True), fully_shard and resize_token_embeddings replace parameters, "
    "so make the optimizer after them";

}  // namespace

IdleWatch::IdleWatch(const Catalog& catalog, const IdleWatch* previous)
    : history_(previous != nullptr ? previous->history_ : std::make_shared<History>()) {
  for (std::size_t row = 0; row < catalog.entries.size(); ++row) {
    const Catalog::Entry& entry = catalog.entries[row];
    if (size_of(entry.shape) > 0) waiting_.push_back({row, &history_->waited[entry.name]});
  }
}

void IdleWatch::observe(Report::Outcome& step, bool zero_rates,
                        std::vector<std::string>& warnings) {
  const Decision decision = step.decision();
  if (decision.reason == Reason::kRequested) return;
  std::int64_t& empty = history_->empty_in_a_row;
  empty = decision.reason == Reason::kEmpty ? empty + 1 : 0;
  if (empty >= 10 && is_power_of_ten(empty)) {
    warnings.push_back(cat("shardstep skipped ", empty, " steps in a row (", decision.counts.total,
                           " in all): no parameter had a gradient, or the window's count was 0. "
                           "Call backward before step, and zero_grad after it. ",
                           kReplaced));
  }
  if (decision.reason != Reason::kNone) return;

  history_->any_signal = history_->any_signal || decision.norm > 0;
  const char* cause = futility(zero_rates);
  std::int64_t& futile = history_->futile_in_a_row;
  futile = cause != nullptr ? futile + 1 : 0;
  if (cause != nullptr && futile >= kPatience && is_power_of_ten(futile))
    warnings.push_back(cat("shardstep has learnt nothing in ", futile, " steps: ", cause));

  if (const std::vector<std::string> names = neglected(step); !names.empty()) {
    warnings.push_back(cat("shardstep has not trained ", quote_some(names), ": no gradient in ",
                           kPatience, " steps. Freeze what the model does not use. ", kReplaced));
  }
}

const char* IdleWatch::futility(bool zero_rates) const {
  if (!history_->any_signal)
    return "every gradient has been zero. Check the loss, and that zero_grad comes after step";
  return zero_rates ? "lr is 0 in every group. Check the scheduler's length" : nullptr;
}

std::vector<std::string> IdleWatch::neglected(Report::Outcome& step) {
  std::vector<std::string> names;
  if (waiting_.empty()) return names;
  const std::vector<Finding> findings = step.findings();
  for (const auto& [row, steps] : waiting_) {
    if (findings[row].present) *steps = kPatience;
    if (*steps == kPatience) continue;
    if (++*steps == kPatience) names.push_back(step.names()[row]);
  }
  std::erase_if(waiting_, [](const Waiting& each) { return *each.steps == kPatience; });
  return names;
}

}  // namespace shardstep
