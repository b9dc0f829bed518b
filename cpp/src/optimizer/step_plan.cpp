#include "optimizer/step_plan.hpp"

#include "optimizer/cataloguing.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// The local checks, and the structure that the other ranks rely on.
Fields structure_of(std::string_view call, const ParamTable& params, const Ranks& ranks) {
  if (ranks.comm && params.has_weights()) ranks.comm->check_reach(call, params.device());
  Fields fields{{"the device", params.device().is_cuda() ? "cuda" : "cpu"}};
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

// What all ranks must agree on. Without ZeRO, the rest concerns those that share a parameter.
Fields fields_for_all(const StepPlan& plan, const Request& request) {
  const bool zero = plan.ranks.zero;
  Fields fields = replanning(true);
  fields.emplace_back("zero", zero ? "True" : "False");
  if (!request.rehearsal)
    fields.emplace_back("the device", plan.params.device().is_cuda() ? "cuda" : "cpu");
  if (zero) fields.insert(fields.end(), plan.structure.begin(), plan.structure.end());
  const GuardOptions& guard = request.guard;
  fields.insert(fields.end(),
                {{"max_grad_norm", is_finite(guard.limit()) ? cat(guard.limit()) : "None"},
                 {"nonfinite", guard.nonfinite == NonFinite::kSkip ? "'skip'" : "'error'"},
                 {"spike_sigmas", guard.spike_sigmas ? cat(*guard.spike_sigmas) : "None"},
                 {"track_norms", plan.tracks_norms ? "True" : "False"},
                 {"loss_scale", scale_text(fixed_scale(guard))}});
  for (std::size_t group = 0; zero && group < plan.params.rules().size(); ++group)
    describe(fields, group, plan.params.rules()[group], false);
  return fields;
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
  if (request.memory.offload() > Offload::kAll)
    throw ValueError(cat(call, ": offload is not an Offload"));
  StepPlan plan{ParamTable(call, std::move(request.groups)), request.ranks, request.memory, {}, {}};
  const std::vector<Rule>& rules = plan.params.rules();
  for (std::size_t group = 0; group < rules.size(); ++group)
    check_structure({call, static_cast<std::int64_t>(group)}, rules[group]);
  plan.structure = structure_of(call, plan.params, plan.ranks);
  plan.lr_gains.resize(rules.size());
  for (Param& param : plan.params.trained()) {
    const Rule& rule = rules[param.group];
    param.format = format_of(rule, param.weight.dtype());
    param.slots = slots_of(rule, param.weight.dtype());
    double& gain = plan.lr_gains[param.group];
    Footprint footprint = footprint_of({call, "weight", &param.name}, param.shape(), rule);
    gain = std::max(gain, footprint.lr_gain);
    param.lines = std::move(footprint.lines);
  }
  for (std::size_t group = 0; group < rules.size(); ++group)
    row_of({call, static_cast<std::int64_t>(group)}, rules[group], plan.lr_gains[group]);
  return plan;
}

bool same_layout(const StepPlan& a, const StepPlan& b) {
  return a.structure == b.structure &&
         std::ranges::equal(a.params.trained(), b.params.trained(), {}, &Param::part, &Param::part);
}

}  // namespace

Fields replanning(bool replans) {
  return {{"a change to the parameters or their rules", replans ? "made" : "not made"}};
}

std::int64_t state_bytes(const Rule& rule, DType weight) {
  std::int64_t bytes = 0;
  for (const StateSlot& slot : slots_of(rule, weight))
    bytes += slot.by_element() ? slot.bytes() : 0;
  return bytes;
}

ZeroTensor zero_tensor(const Shape& shape, DType dtype, const Rule& rule) {
  const Footprint footprint = footprint_of({}, shape, rule);
  return {TensorView{.shape = shape}.size(),
          {rule.index(), scalar_of(dtype).value_or(Scalar{}), state_bytes(rule, dtype)},
          footprint.work,
          footprint.units};
}

StepPlan plan_step(Request request, const StepPlan* previous, bool window_open) {
  const std::string_view call = request.call;
  const std::optional<Communicator>& comm = request.ranks.comm;
  // The other ranks are known to be listening only if the layout is sure to be new.
  const bool listening = previous == nullptr || request.expected ||
                         request.groups.size() != previous->params.rules().size();
  const auto check = [&] {
    StepPlan checked = check_locally(request);
    checked.tracks_norms = previous != nullptr ? previous->tracks_norms : request.guard.track_norms;
    checked.new_layout = listening || !same_layout(checked, *previous);
    if (checked.new_layout && window_open) {
      throw ValueError(cat(call, ": the parameters or their rules changed while a window is open, ",
                           "expected a step first"));
    }
    return checked;
  };
  StepPlan plan =
      comm && listening ? Handshake(*comm, call, request.stream).attempt(check) : check();
  const bool zero = comm && plan.ranks.zero;
  if (!plan.new_layout) {
    if (zero) plan.params.place(previous->params.partition(), comm->rank());
    plan.catalog = previous->catalog;
    return plan;
  }
  if (comm) Handshake(*comm, call, request.stream).agree(fields_for_all(plan, request));
  if (zero) {
    plan.params.place(start_zero(plan.params, previous == nullptr, *comm, request.stream),
                      comm->rank());
    transfer_state(call, plan.params, *comm, plan.memory, request.stream);
  }
  plan.catalog = std::make_shared<const Catalog>(
      comm && !zero ? gather_catalog(call, plan.params, {*comm, call, request.stream}, comm->rank())
                    : own_catalog(plan.params));
  return plan;
}

void check_guard(std::string_view call, const GuardOptions& guard) {
  check_loss_scale(call, guard.loss_scale);
  if (guard.max_grad_norm) check_amount({call}, "max_grad_norm", *guard.max_grad_norm);
  if (const auto sigmas = guard.spike_sigmas; sigmas && !(is_finite(*sigmas) && *sigmas >= 3))
    throw ValueError(
        cat(call, ": spike_sigmas is ", *sigmas, ", expected a finite number of at least 3"));
}

}  // namespace shardstep
