#include "optimizer/placement.hpp"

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

}  // namespace

ZeroTensor zero_tensor(const Shape& shape, DType dtype, const Rule& rule) {
  const Footprint footprint = footprint_of({}, shape, rule);
  return {TensorView{.shape = shape}.size(),
          {rule.index(), scalar_of(dtype).value_or(Scalar{}), slots_of(rule, dtype).size()},
          footprint.work,
          footprint.units};
}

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

}  // namespace shardstep
