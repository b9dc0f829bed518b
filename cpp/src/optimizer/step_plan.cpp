#include "optimizer/step_plan.hpp"

#include "params/state.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

StepPlan check_locally(Request& request) {
  const std::string_view call = request.call;
  check_guard(call, request.guard);
  StepPlan plan{ParamTable(call, std::move(request.groups)), request.ranks, {}, {}};
  plan.structure = structure_of(call, plan.params, plan.ranks);
  const std::vector<Rule>& rules = plan.params.rules();
  plan.lr_gains.resize(rules.size());
  for (Param& param : plan.params.trained()) {
    const Rule& rule = rules[param.group];
    param.slots = slots_of(rule, param.weight.dtype());
    double& gain = plan.lr_gains[param.group];
    gain = std::max(gain, footprint_of({call, "weight", &param.name}, param.shape(), rule).lr_gain);
  }
  for (std::size_t group = 0; group < rules.size(); ++group) {
    const Scope scope{call, static_cast<std::int64_t>(group)};
    row_of(scope, rules[group], plan.lr_gains[group]);
    check_structure(scope, rules[group]);
  }
  return plan;
}

bool same_layout(const StepPlan& a, const StepPlan& b) {
  return a.structure == b.structure &&
         std::ranges::equal(a.params.trained(), b.params.trained(), {}, &Param::part, &Param::part);
}

}  // namespace

StepPlan plan_step(Request request, const StepPlan* previous, bool window_open) {
  const std::string_view call = request.call;
  const std::optional<Communicator>& comm = request.ranks.comm;
  // Only the constructor knows before it has the layout that the other ranks are listening.
  const auto check = [&] { return check_locally(request); };
  StepPlan plan =
      comm && previous == nullptr ? Handshake(*comm, call, request.stream).attempt(check) : check();
  plan.new_layout = previous == nullptr || !same_layout(plan, *previous);
  if (plan.new_layout && window_open) {
    throw ValueError(cat(
        call,
        ": the parameters or their rules changed while a window is open, expected a step first"));
  }
  if (!comm) return plan;

  const auto zero_rank = plan.ranks.zero ? std::optional(comm->rank()) : std::nullopt;
  if (!plan.new_layout) {
    plan.params.place(previous->params.partition(), zero_rank);
    return plan;
  }
  const Handshake handshake(*comm, call, request.stream);
  Fields fields = plan.structure;
  describe_options(fields, plan.params, request.guard);
  handshake.agree(fields);
  plan.params.place(zero_rank ? start_zero(plan.params, previous == nullptr, *comm, request.stream)
                              : gather_shards(call, plan.params, handshake),
                    zero_rank);
  if (zero_rank) transfer_state(call, plan.params, *comm, request.stream);
  return plan;
}

void check_guard(std::string_view call, const GuardOptions& guard) {
  check_loss_scale(call, guard.loss_scale);
  if (guard.max_grad_norm) check_amount({call}, "max_grad_norm", *guard.max_grad_norm);
}

}  // namespace shardstep
