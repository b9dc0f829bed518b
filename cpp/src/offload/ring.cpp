#include "offload/ring.hpp"

#include "base/host_memory.hpp"

namespace shardstep {
namespace {

std::intptr_t address_of(const void* data) { return reinterpret_cast<std::intptr_t>(data); }

// The bytes between two written ranges go out again too, so they may only be padding.
bool joins(const HostRange& first, const HostRange& second) {
  return first.written == second.written &&
         address_of(second.data) <=
             round_up(address_of(first.data) + first.bytes, kHostAlignment) &&
         (!first.written || (first.ends_array && second.begins_array));
}

}  // namespace

Ring::Ring(Device device, Memory memory, std::int64_t bytes)
    : device_(device),
      backend_(&backend_for(device)),
      memory_(std::move(memory)),
      bytes_(round_up(bytes, kHostAlignment)),
      in_(*backend_),
      out_(*backend_) {}

void Ring::prepare(Stream stream) {
  if (!buffer_ && bytes_ > 0) buffer_ = memory_.allocate(device_, bytes_, stream);
}

void Ring::finish() {
  if (memory_.borrowed()) buffer_.reset();
}

void Ring::begin(Stream stream) {
  in_.follow(stream);
  for (Occupied& each : occupied_) spare_events_.push_back(std::move(each.left));
  occupied_.clear();
  piece_ = {};
}

// Each copy is aligned as its range is, so kernels take the same paths through both.
std::int64_t Ring::lay_out(std::vector<HostRange>& ranges) {
  std::ranges::sort(ranges, std::less{}, &HostRange::data);
  runs_.clear();
  std::int64_t end = 0;
  for (const HostRange& range : ranges) {
    if (runs_.empty() || !joins(runs_.back().range, range)) {
      runs_.push_back(
          {range, round_up(end, kHostAlignment) + address_of(range.data) % kHostAlignment});
    }
    auto& [joined, at] = runs_.back();
    joined.bytes =
        std::max(joined.bytes, address_of(range.data) + range.bytes - address_of(joined.data));
    joined.ends_array = range.ends_array;
    end = at + joined.bytes;
    *range.shift = at - address_of(joined.data);
  }
  return round_up(end, kHostAlignment);
}

// Pieces leave in order, so it is enough to wait for the latest that is in the way.
void Ring::make_room(std::int64_t bytes) {
  if (bytes > bytes_) throw Error("a piece of offloaded state is larger than its staging memory");
  const std::int64_t start = piece_.stop + bytes <= bytes_ ? piece_.stop : 0;
  piece_ = {start, start + bytes};
  const auto in_the_way = [&](const Occupied& each) {
    return overlap(each.bytes, piece_).size() > 0;
  };
  const auto end = std::find_if(occupied_.rbegin(), occupied_.rend(), in_the_way).base();
  if (end != occupied_.begin()) std::prev(end)->left->order_before(in_.get());
  for (auto each = occupied_.begin(); each != end; ++each)
    spare_events_.push_back(std::move(each->left));
  occupied_.erase(occupied_.begin(), end);
}

void Ring::fetch(std::vector<HostRange>& ranges, Stream stream) {
  make_room(lay_out(ranges));
  for (const HostRange& range : ranges) *range.shift += address_of(buffer_.get()) + piece_.start;
  for (const Run& run : runs_)
    backend_->transfer(staged(run), run.range.data, run.range.bytes, in_.get());
  in_.precede(stream);
}

void Ring::send(Stream stream) {
  out_.follow(stream);
  for (const Run& run : runs_) {
    if (run.range.written)
      backend_->transfer(run.range.data, staged(run), run.range.bytes, out_.get());
  }
  if (spare_events_.empty()) spare_events_.push_back(backend_->make_event());
  occupied_.emplace_back(piece_, std::move(spare_events_.back())).left->record(out_.get());
  spare_events_.pop_back();
}

void Ring::land(Stream stream) const {
  in_.precede(stream);
  out_.precede(stream);
}

}  // namespace shardstep
