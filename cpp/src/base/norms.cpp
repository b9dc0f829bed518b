#include "base/norms.hpp"

#include <numeric>

namespace shardstep {
namespace {

std::vector<std::int64_t> chunk_bounds(const std::vector<Interval>& items) {
  std::vector<std::int64_t> bounds{0};
  for (const Interval& item : items) {
    bounds.push_back(bounds.back() + round_up(item.size(), kChunkSize) / kChunkSize);
  }
  return bounds;
}

std::vector<Chunk> cut(const std::vector<Interval>& items, std::span<const std::int32_t> labels) {
  std::vector<Chunk> chunks;
  for (std::int32_t item = 0; item < std::ssize(items); ++item) {
    for (std::int64_t begin = items[item].start; begin < items[item].stop; begin += kChunkSize) {
      const std::int64_t count = std::min<std::int64_t>(kChunkSize, items[item].stop - begin);
      chunks.push_back(
          {begin, labels.empty() ? item : labels[item], static_cast<std::int32_t>(count)});
    }
  }
  return chunks;
}

std::vector<std::size_t> each_alone(std::size_t items) {
  std::vector<std::size_t> groups(items + 1);
  std::iota(groups.begin(), groups.end(), 0);
  return groups;
}

std::vector<std::int64_t> picked(const std::vector<std::int64_t>& values,
                                 const std::vector<std::size_t>& places) {
  std::vector<std::int64_t> result(places.size());
  std::ranges::transform(places, result.begin(), [&](std::size_t place) { return values[place]; });
  return result;
}

}  // namespace

ChunkList::ChunkList(Backend& backend, const std::vector<Interval>& items, Stream stream,
                     std::span<const std::int32_t> labels)
    : bounds_(chunk_bounds(items)), chunks_(backend, cut(items, labels), stream) {}

Norms::Norms(Backend& backend, const std::vector<Interval>& items, Stream stream)
    : Norms(backend, items, each_alone(items.size()), stream) {}

Norms::Norms(Backend& backend, const std::vector<Interval>& items,
             const std::vector<std::size_t>& groups, Stream stream)
    : backend_(&backend),
      chunks_(backend, {items.begin(), items.begin() + static_cast<std::ptrdiff_t>(groups.back())},
              stream),
      bounds_(backend, picked(chunks_.bounds(), groups), stream),
      partials_(backend, static_cast<std::size_t>(chunks_.all().count)),
      totals_(backend, groups.size() - 1) {}

void Norms::fold(std::size_t begin, std::size_t end, Stream stream) const {
  const auto items = static_cast<std::int64_t>(end - begin);
  backend_->fold({partials_.data(), bounds_.data() + begin, items, totals_.data() + begin}, stream);
}

void Norms::measure(std::size_t begin, std::size_t end, MeasureArgs args, Stream stream) const {
  args.chunks = chunks_.of_items(begin, end);
  args.partials = partials_.data() + chunks_.bounds()[begin];
  backend_->measure(args, stream);
}

void Norms::measure(const View* gradients, Unscale unscale, Stream stream) const {
  backend_->measure({chunks_.all(), gradients, unscale, partials_.data()}, stream);
  fold(stream);
}

}  // namespace shardstep
