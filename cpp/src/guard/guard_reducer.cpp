#include "guard/guard_reducer.hpp"

#include <algorithm>

namespace shardstep {
namespace {

// Norms are summed, and the rest is combined by its maximum.
std::array<std::pair<Interval, Reduction>, 2> messages_of(const ReducedStats& stats) {
  return {
      {{{0, stats.tensors}, Reduction::kSum}, {{stats.tensors, stats.size()}, Reduction::kMax}}};
}

}  // namespace

Traffic GuardReducer::traffic(std::int64_t tensors, int world_size) {
  Traffic total;
  for (const auto& [words, reduction] : messages_of({nullptr, tensors}))
    total = total + Traffic::all_reduce(words.size() * kInt64.bytes(), world_size);
  return total;
}

GuardReducer::GuardReducer(const ParamTable& params, const Ranks& ranks, Stream stream)
    : device_(params.device()),
      backend_(&backend_for(device_)),
      flags_(*backend_, params.trained().size() + 2),
      reduced_(*backend_, ReducedStats{nullptr, std::ssize(params.trained())}.size()),
      endless_(*backend_, {{std::int64_t{1} << 62, 0}, {}}, stream) {
  for (const auto& comm : {ranks.comm, ranks.replicas}) {
    if (comm) comms_.push_back(*comm);
  }
  for (const Param& param : params.trained()) {
    whole_.push_back(param.placement == Placement::kWhole);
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
  for (const auto& [words, reduction] : messages_of(reduced)) {
    const DType dtype = reduction == Reduction::kSum ? kFloat64 : kInt64;
    comms_.front().all_reduce({reduced.data + words.start, words.size(), dtype, device_}, reduction,
                              stream);
  }
  // Doubles that are not negative order as their bits do.
  if (comms_.size() > 1)
    comms_.back().all_reduce({reduced.data, reduced.size(), kInt64, device_}, Reduction::kMax,
                             stream);
  return reduced;
}

}  // namespace shardstep
