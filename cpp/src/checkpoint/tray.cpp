#include <sys/mman.h>

#include "base/interval_copy.hpp"
#include "base/text.hpp"
#include "shardstep/checkpoint.hpp"
#include "shardstep/error.hpp"

namespace shardstep::detail {
namespace {

// A strided tensor passes through no more of its device's memory than this.
constexpr std::int64_t kMostPacked = 8 << 20;

void check_stretch(const Stretch& stretch, std::int64_t room, bool outward) {
  const Tensor& tensor = *stretch.tensor;
  const std::int64_t width = tensor.dtype().bytes();
  const auto within = [&](std::int64_t begin, std::int64_t size) {
    return begin >= 0 && stretch.bytes >= 0 && stretch.bytes <= size - begin;
  };
  if (!within(stretch.first, tensor.size() * width) || !within(stretch.at, room) ||
      stretch.first % width != 0 || stretch.bytes % width != 0 || (outward && tensor.read_only())) {
    throw ValueError(cat("cannot copy ", stretch.bytes, " bytes from byte ", stretch.first,
                         " of a tensor of shape ", shape_text(tensor.shape())));
  }
}

}  // namespace

Tray::Tray(Device device, std::int64_t bytes)
    : Tray(bytes, backend_for(device).allocate_shared(bytes)) {}

Tray Tray::unpinned(std::int64_t bytes) {
  const auto size = static_cast<std::size_t>(std::max<std::int64_t>(bytes, 1));
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw OutOfMemoryError(cat("cannot allocate ", bytes, " bytes on cpu"));
  madvise(data, size, MADV_HUGEPAGE);
  // Linux would copy every pinned page for each worker that a data loader forks.
  madvise(data, size, MADV_WIPEONFORK);
  return {bytes, {data, [size](void* held) { munmap(held, size); }}};
}

Tray Tray::part(std::int64_t at, std::int64_t bytes) const {
  if (at < 0 || bytes < 0 || bytes > bytes_ - at) throw ValueError("a part is outside its tray");
  return {bytes, {memory_, advance(data(), at)}};
}

void Tray::pin(Device device) {
  if (!pinned_) pinned_ = backend_for(device).pin(data(), bytes_);
}

// The default stream serves every thread, since each tensor has been settled.
void Tray::carry(std::span<const Stretch> stretches, bool outward) {
  for (const Stretch& stretch : stretches) check_stretch(stretch, bytes_, outward);
  Backend* busy = nullptr;
  for (const Stretch& stretch : stretches) {
    const Tensor& tensor = *stretch.tensor;
    Backend& backend = backend_for(tensor.device());
    if (busy != nullptr && busy != &backend) busy->synchronize({});
    busy = &backend;
    const std::int64_t width = tensor.dtype().bytes();
    const auto elements = [&](std::int64_t done, std::int64_t bytes) {
      return Interval{(stretch.first + done) / width, (stretch.first + done + bytes) / width};
    };
    if (is_row_major(tensor.view())) {
      copy_flat(tensor.view(), elements(0, stretch.bytes), advance(data(), stretch.at), !outward,
                {});
      continue;
    }
    Buffer& packed = packed_[to_string(tensor.device())];
    if (!packed) packed = backend.allocate(std::min(bytes_, kMostPacked));
    for (std::int64_t done = 0; done < stretch.bytes; done += kMostPacked) {
      const std::int64_t bytes = std::min(stretch.bytes - done, kMostPacked);
      void* here = advance(data(), stretch.at + done);
      if (outward) backend.transfer(packed.get(), here, bytes, {});
      copy_flat(tensor.view(), elements(done, bytes), packed.get(), !outward, {});
      if (!outward) backend.transfer(here, packed.get(), bytes, {});
    }
  }
  if (busy != nullptr) busy->synchronize({});
}

}  // namespace shardstep::detail
