#include "base/norms.hpp"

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

}  // namespace

ChunkList::ChunkList(Backend& backend, const std::vector<Interval>& items, Stream stream,
                     std::span<const std::int32_t> labels)
    : bounds_(chunk_bounds(items)), chunks_(backend, cut(items, labels), stream) {}

Norms::Norms(Backend& backend, const std::vector<Interval>& items, Stream stream)
    : backend_(&backend),
      chunks_(backend, items, stream),
      bounds_(backend, chunks_.bounds(), stream),
      partials_(backend, static_cast<std::size_t>(chunks_.all().count)),
      totals_(backend, items.size()) {}

void Norms::fold(Stream stream) const {
  const auto items = static_cast<std::int64_t>(totals_.size());
  backend_->fold({partials_.data(), bounds_.data(), items, totals_.data()}, stream);
}

void Norms::measure(const View* gradients, Unscale unscale, Stream stream) const {
  backend_->measure({chunks_.all(), gradients, unscale, partials_.data()}, stream);
  fold(stream);
}

}  // namespace shardstep
