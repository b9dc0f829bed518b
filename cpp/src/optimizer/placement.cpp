#include "optimizer/placement.hpp"

#include <algorithm>

#include "shardstep/error.hpp"

namespace shardstep {
namespace {

void describe_structure(Fields& fields, const std::string& group, const Rule& rule) {
  constexpr std::array kNames{"none", "AdamW", "Muon"};
  fields.emplace_back(group + "rule", kNames.at(rule.index()));
  if (const auto* adamw = std::get_if<AdamW>(&rule))
    fields.emplace_back(group + "amsgrad", cat(adamw->amsgrad));
  const auto* muon = std::get_if<Muon>(&rule);
  if (muon == nullptr) return;
  std::string schedule;
  for (const auto& [a, b, c] : muon->schedule) schedule += cat("(", a, ", ", b, ", ", c, ")");
  fields.insert(fields.end(),
                {{group + "ns_coefficients", schedule},
                 {group + "adjust_lr_fn", cat("choice ", static_cast<int>(muon->adjust_lr))},
                 {group + "transposed", cat(muon->transposed)},
                 {group + "matrices", cat("choice ", static_cast<int>(muon->matrices))},
                 {group + "split", shape_text(muon->split)}});
}

void describe_rates(Fields& fields, const std::string& group, const Rule& rule) {
  const auto add = [&](const char* key, const auto&... value) {
    fields.emplace_back(group + key, cat(value...));
  };
  const auto add_shared = [&](const auto& options) {
    add("lr", options.lr);
    add("eps", options.eps);
    add("weight_decay", options.weight_decay);
  };
  if (const auto* adamw = std::get_if<AdamW>(&rule)) {
    add_shared(*adamw);
    add("betas", "(", adamw->beta1, ", ", adamw->beta2, ")");
    add("maximize", adamw->maximize);
  } else if (const auto* muon = std::get_if<Muon>(&rule)) {
    add_shared(*muon);
    add("momentum", muon->momentum);
    add("nesterov", muon->nesterov);
  }
}

Fields all_fields(const Agreement& agreement, const Proposal& proposal) {
  Fields fields = agreement.structure;
  const GuardOptions& guard = proposal.guard;
  fields.insert(fields.end(),
                {{"max_grad_norm", guard.max_grad_norm ? cat(*guard.max_grad_norm) : "None"},
                 {"nonfinite", guard.nonfinite == NonFinite::kSkip ? "'skip'" : "'error'"},
                 {"loss_scale", scale_text(fixed_scale(guard))}});
  for (std::size_t group = 0; group < proposal.groups.size(); ++group) {
    describe_rates(fields, cat("group ", group, "'s "), proposal.groups[group].rule);
  }
  return fields;
}

// `intervals` has a start and a stop for each entry of each rank.
Bounds tile(std::string_view call, const ParamTable& params, std::size_t index,
            const std::vector<std::int64_t>& intervals) {
  const Entry& entry = params.entries()[index];
  const std::size_t stride = 2 * params.entries().size();
  Bounds bounds{0};
  for (std::size_t at = 2 * index; at < intervals.size(); at += stride) {
    const Interval given{intervals[at], intervals[at + 1]};
    if (given.size() > 0 && given.start != bounds.back()) {
      throw ValueError(cat(call, ": the shard of ", quote(entry.name), " on rank ", at / stride,
                           " starts at ", given.start, ", expected ", bounds.back(),
                           ": the shards must tile it in rank order"));
    }
    bounds.push_back(bounds.back() + given.size());
  }
  if (bounds.back() != entry.size()) {
    throw ValueError(cat(call, ": the shards of ", quote(entry.name), " end at ", bounds.back(),
                         " on rank ", bounds.size() - 2, ", expected them to tile its ",
                         entry.size(), " elements"));
  }
  return bounds;
}

void place_zero(Agreement& agreement, const Proposal& proposal, const Communicator& comm,
                Stream stream) {
  std::vector<ZeroTensor> tensors;
  Communicator::Named weights;
  for (const Entry& entry : proposal.params.entries()) {
    tensors.push_back(
        zero_tensor(entry.shape, entry.weight.dtype(), proposal.groups[entry.group].rule));
    weights.emplace_back(entry.name, entry.weight.view());
  }
  agreement.partition = plan_zero(tensors, comm.world_size());
  for (const Group& group : proposal.groups) {
    if (proposal.previous != nullptr || !std::holds_alternative<Frozen>(group.rule)) continue;
    for (const Parameter& frozen : group.parameters) {
      if (!frozen.weight.read_only() && !frozen.part)
        weights.emplace_back(frozen.name, frozen.weight.view());
    }
  }
  comm.broadcast(weights, 0, stream);
}

}  // namespace

ZeroTensor zero_tensor(const Shape& shape, DType dtype, const Rule& rule) {
  const auto* muon = std::get_if<Muon>(&rule);
  const int algorithm = muon != nullptr ? 0 : std::get<AdamW>(rule).amsgrad ? 2 : 1;
  ZeroTensor tensor{TensorView{.shape = shape}.size(),
                    4 * algorithm + static_cast<int>(scalar_of(dtype).value_or(Scalar{}))};
  if (muon == nullptr || tensor.size == 0) return tensor;
  const std::vector<Matrix> matrices = matrices_of({}, shape, {0, tensor.size}, *muon);
  for (const Matrix& matrix : matrices) tensor.work += matrix.work();
  tensor.units = std::ssize(matrices) / std::max<std::int64_t>(std::ssize(muon->split), 1);
  return tensor;
}

Agreement propose(std::string_view call, const std::vector<Group>& groups, const ParamTable& params,
                  const Ranks& ranks) {
  if (ranks.replicas && (!ranks.comm || ranks.zero))
    throw ValueError(cat(call, ": replicas need a communicator, and no ZeRO"));
  if (ranks.comm && !params.entry_of().empty()) ranks.comm->check_reach(call, params.device());
  Agreement agreement;
  Fields& fields =
      agreement.structure = {{"zero", ranks.zero ? "True" : "False"},
                             {"the device", params.device().is_cuda() ? "cuda" : "cpu"}};
  for (std::size_t group = 0; group < groups.size(); ++group)
    describe_structure(fields, cat("group ", group, "'s "), groups[group].rule);
  for (const Entry& entry : params.entries()) {
    const bool shard = entry.placement == Placement::kShard;
    if (shard && ranks.zero) {
      throw ValueError(cat(ErrorLabel{call, "weight", &entry.name},
                           " is a shard, but zero=True shards whole weights itself"));
    }
    if (!ranks.comm && entry.interval.size() != entry.size()) {
      throw ValueError(cat(ErrorLabel{call, "weight", &entry.name},
                           " is a shard, expected a comm that reaches the rest of it"));
    }
    fields.emplace_back("weight " + quote(entry.name),
                        cat(shard ? "a shard of " : "", to_string(entry.weight.dtype()), " ",
                            shape_text(entry.shape), " in group ", entry.group));
    agreement.given.push_back(entry.interval);
  }
  return agreement;
}

bool same_layout(const Agreement& a, const Agreement& b) {
  return a.structure == b.structure && a.given == b.given;
}

void conclude(std::string_view call, Agreement& agreement, const Proposal& proposal,
              const Ranks& ranks, Stream stream) {
  if (!ranks.comm) return;
  const Handshake handshake(*ranks.comm, call, stream);
  handshake.agree(all_fields(agreement, proposal));
  if (ranks.zero) return place_zero(agreement, proposal, *ranks.comm, stream);

  std::vector<std::int64_t> own;
  for (const Interval& interval : agreement.given)
    own.insert(own.end(), {interval.start, interval.stop});
  const std::vector<std::int64_t> all = handshake.gather(own);
  for (std::size_t i = 0; i < agreement.given.size(); ++i) {
    const bool shard = proposal.params.entries()[i].placement == Placement::kShard;
    agreement.partition.push_back(shard ? tile(call, proposal.params, i, all) : Bounds{});
  }
}

}  // namespace shardstep
