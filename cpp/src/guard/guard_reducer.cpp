#include "guard/guard_reducer.hpp"

#include <algorithm>

namespace shardstep {

Consensus::Consensus(const Roster& roster, const Ranks& ranks, Stream stream)
    : device_(roster.device()),
      backend_(&backend_for(device_)),
      votes_(*backend_, roster.entries().size() + 2),
      ballot_(*backend_, Ballot{nullptr, std::ssize(roster.entries())}.size()),
      endless_(*backend_, {{std::int64_t{1} << 62, 0}, {}}, stream) {
  for (const auto& comm : {ranks.comm, ranks.replicas}) {
    if (comm) comms_.push_back(*comm);
  }
  for (const Entry& entry : roster.entries()) {
    whole_.push_back(entry.placement == Placement::kWhole);
  }
}

Ballot Consensus::combine(const Opinion& own, Staging& staging, Stream stream) {
  const std::vector<bool>& present = own.present;
  const bool first_rank = comms_.front().rank() == 0;
  std::uint64_t summary = 0;
  for (std::size_t i = 0; i < present.size(); ++i) {
    votes_.set(i, {present[i], !whole_[i] || first_rank});
    if (whole_[i] && present[i]) summary = (summary + i + 1) * 0x9E3779B97F4A7C15U;
  }
  votes_.set(present.size(), {std::ranges::count(present, true) > 0});
  votes_.set(present.size() + 1, {own.skip});
  votes_.flush(staging);

  const Ballot ballot{ballot_.data(), std::ssize(present)};
  backend_->vote(
      {ballot, own.magnitudes, votes_.data(), static_cast<std::int64_t>(summary), own.count},
      stream);
  comms_.front().all_reduce({ballot.data, ballot.tensors, kFloat64, device_}, Reduction::kSum,
                            stream);
  comms_.front().all_reduce(
      {ballot.data + ballot.tensors, ballot.size() - ballot.tensors, kInt64, device_},
      Reduction::kMax, stream);
  // Doubles that are not negative order as their bits do.
  if (comms_.size() > 1)
    comms_.back().all_reduce({ballot.data, ballot.size(), kInt64, device_}, Reduction::kMax,
                             stream);
  return ballot;
}

}  // namespace shardstep
