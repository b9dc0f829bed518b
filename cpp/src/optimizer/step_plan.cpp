#include "optimizer/step_plan.hpp"

#include "shardstep/error.hpp"

namespace shardstep {
namespace {

Bounds tile(std::string_view call, const Param& param, const std::vector<Interval>& shards) {
  Bounds bounds{0};
  for (const Interval& shard : shards) {
    if (shard.size() > 0 && shard.start != bounds.back()) {
      throw ValueError(cat(call, ": the shard of ", quote(param.name), " on rank ",
                           bounds.size() - 1, " starts at ", shard.start, ", expected ",
                           bounds.back(), ": the shards must tile it in rank order"));
    }
    bounds.push_back(bounds.back() + shard.size());
  }
  if (bounds.back() != param.size()) {
    throw ValueError(cat(call, ": the shards of ", quote(param.name), " end at ", bounds.back(),
                         " on rank ", bounds.size() - 2, ", expected them to tile its ",
                         param.size(), " elements"));
  }
  return bounds;
}

// The local checks, and the structure that the ranks are to compare.
Fields structure_of(std::string_view call, const ParamTable& params, const Ranks& ranks) {
  if (ranks.replicas && (!ranks.comm || ranks.zero))
    throw ValueError(cat(call, ": replicas need a communicator, and no ZeRO"));
  if (ranks.comm && params.has_weights()) ranks.comm->check_reach(call, params.device());
  Fields fields{{"zero", ranks.zero ? "True" : "False"},
                {"the device", params.device().is_cuda() ? "cuda" : "cpu"}};
  for (std::size_t group = 0; group < params.rules().size(); ++group)
    describe(fields, group, params.rules()[group], true);
  for (const Param& param : params.trained()) {
    const ErrorLabel label{call, "weight", &param.name};
    if (param.part && ranks.zero)
      throw ValueError(cat(label, " is a shard, but zero=True shards whole weights itself"));
    if (!ranks.comm && param.interval.size() != param.size())
      throw ValueError(cat(label, " is a shard, expected a comm that reaches the rest of it"));
    fields.emplace_back("weight " + quote(param.name),
                        cat(param.part ? "a shard of " : "", to_string(param.weight.dtype()), " ",
                            shape_text(param.shape()), " in group ", param.group));
  }
  return fields;
}

// What else they compare: the options that may change from step to step.
void describe_options(Fields& fields, const ParamTable& params, const GuardOptions& guard) {
  fields.insert(fields.end(),
                {{"max_grad_norm", guard.max_grad_norm ? cat(*guard.max_grad_norm) : "None"},
                 {"nonfinite", guard.nonfinite == NonFinite::kSkip ? "'skip'" : "'error'"},
                 {"loss_scale", scale_text(fixed_scale(guard))}});
  for (std::size_t group = 0; group < params.rules().size(); ++group)
    describe(fields, group, params.rules()[group], false);
}

Partition gather_shards(std::string_view call, const ParamTable& params,
                        const Handshake& handshake) {
  std::vector<Interval> own;
  for (const Param& param : params.trained()) own.push_back(param.interval);
  const std::vector<std::vector<Interval>> all = handshake.gather(own);
  Partition partition;
  for (const Param& param : params.trained())
    partition.push_back(param.part ? tile(call, param, all[param.row]) : Bounds{});
  return partition;
}

// Chooses the intervals, and broadcasts the weights.
Partition start_zero(const ParamTable& params, bool frozen_too, const Communicator& comm,
                     Stream stream) {
  std::vector<ZeroTensor> tensors;
  Communicator::Named weights;
  for (const Param& param : params.trained()) {
    tensors.push_back(
        zero_tensor(param.shape(), param.weight.dtype(), params.rules()[param.group]));
    weights.emplace_back(param.name, param.weight.view());
  }
  for (const Param& param : params.others()) {
    const bool frozen = std::holds_alternative<Frozen>(params.rules()[param.group]);
    if (frozen_too && frozen && !param.weight.read_only() && !param.part)
      weights.emplace_back(param.name, param.weight.view());
  }
  comm.broadcast(weights, 0, stream);
  return plan_zero(tensors, comm.world_size());
}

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

ZeroTensor zero_tensor(const Shape& shape, DType dtype, const Rule& rule) {
  const Footprint footprint = footprint_of({}, shape, rule);
  return {TensorView{.shape = shape}.size(),
          {rule.index(), scalar_of(dtype).value_or(Scalar{}), slots_of(rule, dtype).size()},
          footprint.work,
          footprint.units};
}

StepPlan plan_step(Request request, const StepPlan* previous, bool window_open) {
  const std::string_view call = request.call;
  const std::optional<Communicator>& comm = request.ranks.comm;
  // The other ranks are known to be listening only if the layout is sure to be new.
  const bool listening =
      previous == nullptr || request.groups.size() != previous->params.rules().size();
  const auto check = [&] {
    StepPlan checked = check_locally(request);
    checked.new_layout = listening || !same_layout(checked, *previous);
    if (checked.new_layout && window_open) {
      throw ValueError(cat(call, ": the parameters or their rules changed while a window is open, ",
                           "expected a step first"));
    }
    return checked;
  };
  StepPlan plan =
      comm && listening ? Handshake(*comm, call, request.stream).attempt(check) : check();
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
