#include "optimizer/step_plan.hpp"

#include "params/state_transfer.hpp"
#include "rules/adamw.hpp"
#include "rules/muon/newton_schulz.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

void cut_matrices(std::string_view call, StepPlan& plan) {
  plan.matrix_sets.assign(plan.groups.size(), {});
  plan.lr_scales.assign(plan.groups.size(), 0);
  for (std::size_t tensor = 0; tensor < plan.params.entries().size(); ++tensor) {
    const Entry& entry = plan.params.entries()[tensor];
    const auto* muon = std::get_if<Muon>(&plan.groups[entry.group].rule);
    if (muon == nullptr) continue;
    plan.matrix_sets[entry.group].schedule = muon->schedule;
    for (Matrix& matrix :
         matrices_of({call, "weight", &entry.name}, entry.shape, entry.interval, *muon)) {
      matrix.tensor = tensor;
      plan.lr_scales[entry.group] = std::max(plan.lr_scales[entry.group], matrix.lr_scale);
      plan.matrix_sets[entry.group].matrices.push_back(matrix);
    }
  }
}

StepPlan check_locally(Request& request) {
  check_guard(request.call, request.guard);
  ParamTable params(request.call, request.groups);
  Agreement agreement = propose(request.call, request.groups, params, request.ranks);
  StepPlan plan{
      std::move(request.groups), std::move(params), request.ranks, std::move(agreement), {}, {}};
  cut_matrices(request.call, plan);
  for (std::size_t group = 0; group < plan.groups.size(); ++group) {
    const Scope scope{request.call, static_cast<std::int64_t>(group)};
    row_of(scope, plan.groups[group].rule, plan.lr_scales[group]);
    if (const auto* muon = std::get_if<Muon>(&plan.groups[group].rule))
      check_schedule(scope, muon->schedule);
  }
  return plan;
}

}  // namespace

StepPlan plan_step(Request request, const Agreement* previous, bool window_open) {
  // Until the layout is known, so is not whether the other ranks are listening, unless this is the
  // constructor.
  const std::optional<Communicator>& comm = request.ranks.comm;
  const auto check = [&] { return check_locally(request); };
  StepPlan plan = comm && previous == nullptr
                      ? Handshake(*comm, request.call, request.stream).attempt(check)
                      : check();

  if (previous != nullptr && same_layout(plan.agreement, *previous)) {
    plan.agreement = *previous;
    plan.agreement.fresh = false;
  } else if (window_open) {
    throw ValueError(cat(
        request.call,
        ": the parameters or their rules changed while a window is open, expected a step first"));
  } else {
    conclude(request.call, plan.agreement, {plan.groups, plan.params, request.guard, previous},
             plan.ranks, request.stream);
  }
  if (comm && plan.ranks.zero) {
    if (plan.agreement.fresh)
      transfer_state(request.call, plan.groups, plan.params, *comm, plan.agreement.partition,
                     request.stream);
    plan.params.shard_state(plan.agreement.partition, comm->rank());
    cut_matrices(request.call, plan);
  }
  return plan;
}

void check_guard(std::string_view call, const GuardOptions& guard) {
  check_loss_scale(call, guard.loss_scale);
  if (guard.max_grad_norm) check_amount({call}, "max_grad_norm", *guard.max_grad_norm);
}

RuleRow row_of(const Scope& scope, const Rule& rule, double lr_scale) {
  if (const auto* adamw = std::get_if<AdamW>(&rule)) return rule_row(scope, *adamw);
  if (const auto* muon = std::get_if<Muon>(&rule)) return rule_row(scope, *muon, lr_scale);
  return {};
}

}  // namespace shardstep
