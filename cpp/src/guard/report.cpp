#include "guard/report.hpp"

#include <array>
#include <limits>
#include <unordered_set>

#include "base/text.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

double infinite_if_nan(double norm) {
  return is_finite(norm) ? norm : std::numeric_limits<double>::infinity();
}

}  // namespace

std::string to_string(Reason reason) {
  constexpr std::array kNames{"none",      "requested", "mismatch", "empty",
                              "nonfinite", "overflow",  "spike"};
  return kNames.at(static_cast<std::size_t>(reason));
}

Report::Outcome::Outcome(std::shared_ptr<const std::vector<std::string>> names, Source source)
    : names_(std::move(names)), source_(std::move(source)) {}

Report::Outcome::Outcome(std::vector<std::string> names, const Decision& decision,
                         std::vector<Finding> findings, std::optional<std::vector<Change>> changes)
    : names_(std::make_shared<const std::vector<std::string>>(std::move(names))),
      decision_(decision),
      findings_(std::move(findings)),
      changes_(std::move(changes)) {}

void Report::Outcome::fetch() {
  if (!source_) return;
  source_->done->wait();
  for (const auto& comm : source_->comms) {
    if (comm) comm->check();
  }
  if (!source_->decision->made)
    throw ValueError("the report is of a step in a CUDA graph that has not been replayed yet");
  decision_ = *source_->decision;
  findings_.assign(source_->findings, source_->findings + names_->size());
  changes_.reset();
  if (source_->changes != nullptr && decision_.reason == Reason::kNone)
    changes_.emplace(source_->changes, source_->changes + names_->size());
  if (!source_->replayed) source_.reset();
}

Decision Report::Outcome::decision() {
  const std::scoped_lock lock(mutex_);
  fetch();
  return decision_;
}

std::vector<Finding> Report::Outcome::findings() {
  const std::scoped_lock lock(mutex_);
  fetch();
  return findings_;
}

std::optional<Report::Norms> Report::Outcome::norms(double Change::* squares) {
  const std::scoped_lock lock(mutex_);
  fetch();
  if (!changes_) return std::nullopt;
  Norms found;
  for (const Change& change : *changes_) {
    const double norm = static_cast<float>(std::sqrt(change.*squares));
    found.emplace_back((*names_)[found.size()], infinite_if_nan(norm));
  }
  return found;
}

std::vector<std::string> Report::Outcome::offenders() {
  const std::vector<Finding> all = findings();
  std::vector<std::string> names;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].offends) names.push_back((*names_)[i]);
  }
  return names;
}

std::optional<std::string> Report::Outcome::complaint() {
  const Decision made = decision();
  if (made.routine) return std::nullopt;
  const Reason reason = made.reason;
  if (reason == Reason::kMismatch) {
    return "the ranks differ in their window's count, which without ZeRO is to be the total over "
           "all ranks, or in which whole weights have a gradient";
  }
  const auto culprits = [this] {
    const std::vector<std::string> names = offenders();
    return names.empty() ? "a weight on another rank" : quote_some(names);
  };
  if (reason == Reason::kNonFinite) {
    if (is_finite(made.norm))
      return "a learning rate, weight decay or momentum on the device is out of range";
    return "non-finite values in the gradient of " + culprits();
  }
  if (reason == Reason::kOverflow) {
    return "overflow: AdamW cannot square the gradient of " + culprits() +
           " in float32, or in the format of its moments (max_grad_norm prevents this)";
  }
  if (reason == Reason::kSpike)
    return cat("a spike: the gradient's norm of ", made.norm, " is far above the recent ones");
  return std::nullopt;
}

void Report::wait() const { outcome_->decision(); }

Reason Report::reason() const { return outcome_->decision().reason; }

std::optional<double> Report::grad_norm() const {
  const Decision decision = outcome_->decision();
  if (decision.reason == Reason::kNonFinite) return std::numeric_limits<double>::infinity();
  if (decision.reason != Reason::kNone && decision.reason < Reason::kOverflow) return std::nullopt;
  return decision.norm;
}

double Report::clip() const { return skipped() ? 1.0 : outcome_->decision().clip; }

std::vector<std::string> Report::nonfinite_names() const { return outcome_->offenders(); }

Report::Norms Report::grad_norms() const {
  const std::vector<Finding> findings = outcome_->findings();
  Norms norms;
  norms.reserve(findings.size());
  for (std::size_t i = 0; i < findings.size(); ++i) {
    norms.emplace_back(outcome_->names()[i], infinite_if_nan(findings[i].norm));
  }
  return norms;
}

std::optional<Report::Norms> Report::update_norms() const {
  return outcome_->norms(&Change::update);
}

std::optional<Report::Norms> Report::weight_norms() const {
  return outcome_->norms(&Change::weight);
}

Report detail::report_of(Reason reason, std::optional<double> grad_norm, double clip,
                         const std::vector<std::string>& nonfinite_names,
                         const Report::Norms& grad_norms,
                         const std::optional<Report::Norms>& update_norms,
                         const std::optional<Report::Norms>& weight_norms) {
  const std::unordered_set<std::string> offenders(nonfinite_names.begin(), nonfinite_names.end());
  std::vector<std::string> names;
  std::vector<Finding> findings;
  for (const auto& [name, norm] : grad_norms) {
    names.push_back(name);
    findings.push_back({norm, offenders.contains(name), true});
  }
  std::optional<std::vector<Change>> changes;
  if (update_norms && weight_norms) {
    changes.emplace();
    for (std::size_t i = 0; i < names.size(); ++i)
      changes->push_back(
          {std::pow(update_norms->at(i).second, 2), std::pow(weight_norms->at(i).second, 2)});
  }
  const Decision decision{reason, false, true, 1, grad_norm.value_or(0), clip, {}};
  return Report(std::make_shared<Report::Outcome>(std::move(names), decision, std::move(findings),
                                                  std::move(changes)));
}

}  // namespace shardstep
