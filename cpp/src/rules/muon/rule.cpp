#include "rules/muon/rule.hpp"

#include "rules/muon/updater.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

RuleRow RuleTraits<Muon>::row(const Scope& scope, const Muon& rule, double lr_gain) {
  check_fraction(scope, "momentum", rule.momentum);
  check_amount(scope, "eps", rule.eps);
  check_amount(scope, "lr, adjusted for the matrices' shapes,", rule.lr * lr_gain);
  return {.update = {.first = Average::of(rule.momentum),
                     .eps = static_cast<float>(rule.eps),
                     .nesterov = rule.nesterov},
          .lr_gain = lr_gain};
}

void RuleTraits<Muon>::check_structure(const Scope& scope, const Muon& rule) {
  check_schedule(scope, rule.schedule);
  if (rule.normuon_beta) check_fraction(scope, "normuon_beta", *rule.normuon_beta);
  if (rule.normuon_axis > Muon::NeuronAxis::kLonger)
    throw ValueError(cat(scope, "normuon_axis is not a NeuronAxis"));
}

Footprint RuleTraits<Muon>::footprint(const ErrorLabel& label, const Shape& shape,
                                      const Muon& rule) {
  const std::vector<Matrix> matrices = matrices_of(label, shape, rule);
  const std::int64_t blocks = std::max<std::int64_t>(std::ssize(rule.split), 1);
  Footprint footprint{.units = std::max<std::int64_t>(std::ssize(matrices) / blocks, 1)};
  for (const Matrix& matrix : matrices) {
    footprint.lr_gain = std::max(footprint.lr_gain, matrix.lr_scale);
    footprint.work += matrix.work();
  }
  if (rule.normuon_beta) footprint.lines = lines_of(shape, rule);
  return footprint;
}

std::unique_ptr<Updater> RuleTraits<Muon>::updater(std::size_t /*index*/, const Workload& workload,
                                                   const Where& where) {
  return std::make_unique<MuonUpdater>(Jobs(workload.entries).all(), where);
}

void RuleTraits<Muon>::connect(const Workload& workload, const Where& where, void* two_per_rank) {
  if (!where.comm) return;
  const Communicator& comm = *where.comm;
  const Jobs jobs(workload.entries);
  const Routes routes = plan_routes(jobs.all(), comm.world_size());
  if (!routes.exchanges) return;
  // Every piece comes back the way it went, so each leg is needed in both directions.
  std::vector<std::int64_t> legs(comm.world_size());
  for (std::size_t job = 0; job < jobs.all().size(); ++job) {
    const std::vector<int>& owners = routes.owners[routes.of_job[job].owners];
    each_holder(jobs.all()[job], owners.size(), [&](const Patch&, int holder, std::size_t copy) {
      if (holder == owners[copy]) return;
      if (holder == comm.rank()) legs[owners[copy]] = 1;
      if (owners[copy] == comm.rank()) legs[holder] = 1;
    });
  }
  const std::int64_t bytes = std::ranges::count(legs, 1);
  comm.all_to_all({two_per_rank, bytes, kUInt8, where.device}, legs,
                  {advance(two_per_rank, comm.world_size()), bytes, kUInt8, where.device}, legs,
                  where.stream);
}

void RuleTraits<Muon>::estimate(const Workload& workload, detail::CostEstimate& cost) {
  const Jobs jobs(workload.entries);
  for (const Job& job : jobs.all())
    cost.largest_work = std::max(cost.largest_work, job.matrix.work());
  const auto world_size = static_cast<int>(cost.work.size());
  const Routes routes = plan_routes(jobs.all(), world_size);
  // The rest of a rank's planning, so that timing this times all of it.
  plan_rounds(jobs.all(), routes, 0, std::int64_t{1} << 30);
  const Traffic means = Traffic::all_reduce(bytes_of<float>(shared_lines(jobs.all())), world_size);
  cost.calls += routes.traffic(0).calls + means.calls;
  for (int rank = 0; rank < world_size; ++rank) {
    cost.work[rank] += routes.loads[rank].work;
    cost.bytes_sent[rank] += routes.traffic(rank).bytes_sent + means.bytes_sent;
  }
}

}  // namespace shardstep
