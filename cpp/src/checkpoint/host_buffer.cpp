#include <sys/mman.h>

#include "base/host_memory.hpp"
#include "base/interval_copy.hpp"
#include "base/text.hpp"
#include "shardstep/checkpoint.hpp"
#include "shardstep/error.hpp"

namespace shardstep::detail {
namespace {

// A strided tensor passes through no more of its device's memory than this.
constexpr std::int64_t kMostPacked = 8 << 20;

void check_range(const ByteRange& range, std::int64_t room) {
  const Tensor& tensor = *range.tensor;
  const std::int64_t width = tensor.dtype().bytes();
  const auto within = [&](std::int64_t begin, std::int64_t size) {
    return begin >= 0 && range.bytes >= 0 && range.bytes <= size - begin;
  };
  if (!within(range.first, tensor.size() * width) || !within(range.at, room) ||
      range.first % width != 0 || range.bytes % width != 0) {
    throw ValueError(cat("cannot copy ", range.bytes, " bytes from byte ", range.first,
                         " of a tensor of shape ", shape_text(tensor.shape())));
  }
}

}  // namespace

HostBuffer::HostBuffer(Device device, std::int64_t bytes)
    : HostBuffer(bytes, backend_for(device).allocate_shared(bytes)) {}

HostBuffer HostBuffer::unpinned(std::int64_t bytes) {
  return {bytes, map_pages(bytes, MADV_WIPEONFORK)};
}

HostBuffer HostBuffer::part(std::int64_t at, std::int64_t bytes) const {
  if (at < 0 || bytes < 0 || bytes > bytes_ - at) throw ValueError("a part is outside its buffer");
  return {bytes, {memory_, advance(data(), at)}};
}

void HostBuffer::pin(Device device) {
  if (!pinned_) pinned_ = backend_for(device).pin(data(), bytes_);
}

// The default stream serves every thread, since each tensor has been settled.
void HostBuffer::fetch(std::span<const ByteRange> byte_ranges) {
  for (const ByteRange& range : byte_ranges) check_range(range, bytes_);
  Backend* busy = nullptr;
  for (const ByteRange& range : byte_ranges) {
    const Tensor& tensor = *range.tensor;
    Backend& backend = backend_for(tensor.device());
    if (busy != nullptr && busy != &backend) busy->synchronize({});
    busy = &backend;
    const std::int64_t width = tensor.dtype().bytes();
    const auto elements = [&](std::int64_t done, std::int64_t bytes) {
      return Interval{(range.first + done) / width, (range.first + done + bytes) / width};
    };
    if (is_row_major(tensor.view())) {
      copy_flat(tensor.view(), elements(0, range.bytes), advance(data(), range.at), true, {});
      continue;
    }
    Buffer& packed = packed_[to_string(tensor.device())];
    if (!packed) packed = backend.allocate(std::min(bytes_, kMostPacked));
    for (std::int64_t done = 0; done < range.bytes; done += kMostPacked) {
      const std::int64_t bytes = std::min(range.bytes - done, kMostPacked);
      void* here = advance(data(), range.at + done);
      copy_flat(tensor.view(), elements(done, bytes), packed.get(), true, {});
      backend.transfer(here, packed.get(), bytes, {});
    }
  }
  if (busy != nullptr) busy->synchronize({});
}

}  // namespace shardstep::detail
