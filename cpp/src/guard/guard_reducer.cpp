#include "guard/guard_reducer.hpp"

#include <algorithm>

namespace shardstep {

GuardReducer::GuardReducer(const ParamTable& params, const Ranks& ranks, Stream stream)
    : device_(params.device()),
      backend_(&backend_for(device_)),
      flags_(*backend_, params.entries().size() + 2),
      reduced_(*backend_, ReducedStats{nullptr, std::ssize(params.entries())}.size()),
      endless_(*backend_, {{std::int64_t{1} << 62, 0}, {}}, stream) {
  for (const auto& comm : {ranks.comm, ranks.replicas}) {
    if (comm) comms_.push_back(*comm);
  }
  for (const Entry& entry : params.entries()) {
    whole_.push_back(entry.placement == Placement::kWhole);
  }
}

ReducedStats GuardReducer::combine(const LocalStats& own, Staging& staging, Stream stream) {
  const std::vector<bool>& present = own.present;
  const bool first_rank = comms_.front().rank() == 0;
  std::uint64_t summary = 0;
  for (std::size_t i = 0; i < present.size(); ++i) {
    flags_.set(i, {present[i], !whole_[i] || first_rank});
    if (whole_[i] && present[i]) summary = (summary + i + 1) * 0x9E3779B97F4A7C15U;
  }
  flags_.set(present.size(), {std::ranges::count(present, true) > 0});
  flags_.set(present.size() + 1, {own.skip});
  flags_.flush(staging);

  const ReducedStats reduced{reduced_.data(), std::ssize(present)};
  backend_->pack_stats(
      {reduced, own.magnitudes, flags_.data(), static_cast<std::int64_t>(summary), own.count},
      stream);
  comms_.front().all_reduce({reduced.data, reduced.tensors, kFloat64, device_}, Reduction::kSum,
                            stream);
  comms_.front().all_reduce(
      {reduced.data + reduced.tensors, reduced.size() - reduced.tensors, kInt64, device_},
      Reduction::kMax, stream);
  // Doubles that are not negative order as their bits do.
  if (comms_.size() > 1)
    comms_.back().all_reduce({reduced.data, reduced.size(), kInt64, device_}, Reduction::kMax,
                             stream);
  return reduced;
}

}  // namespace shardstep
