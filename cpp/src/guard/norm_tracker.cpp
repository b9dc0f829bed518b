#include "guard/norm_tracker.hpp"

namespace shardstep {
namespace {

std::vector<std::int32_t> places_of(const ParamTable& params, const Catalog& catalog, int rank) {
  const auto count = static_cast<std::int32_t>(catalog.entries.size());
  std::vector<std::int32_t> places(params.trained().size(), count);
  for (std::int32_t i = 0; i < count; ++i) {
    const Catalog::Entry& entry = catalog.entries[i];
    const auto place = entry.tiling->place_of(rank);
    if (place && place->second == 0) places[entry.row] = i;
  }
  return places;
}

}  // namespace

NormTracker::NormTracker(const ParamTable& params, const Catalog& catalog,
                         std::optional<Communicator> comm, Stream stream)
    : device_(params.device()),
      backend_(&backend_for(device_)),
      comm_(std::move(comm)),
      places_(*backend_, places_of(params, catalog, comm_ ? comm_->rank() : 0), stream),
      totals_(*backend_, catalog.entries.size() + 1) {}

Tracking NormTracker::begin(Stream stream) const {
  backend_->clear(totals_.data(), bytes_of<Change>(totals_.size()), stream);
  return {totals_.data(), places_.data()};
}

void NormTracker::end(const Tables& tables, Chunks idle, Change* shown, Stream stream) const {
  const std::int64_t count = std::ssize(totals_) - 1;
  backend_->weigh_idle({idle, tables}, stream);
  if (comm_ && count > 0)
    comm_->all_reduce({totals_.data(), 2 * count, kFloat64, device_}, Reduction::kSum, stream);
  backend_->transfer(shown, totals_.data(), bytes_of<Change>(count), stream);
}

}  // namespace shardstep
