#include "shardstep/checkpoint.hpp"

#include "base/checks.hpp"
#include "base/interval_copy.hpp"
#include "kernels/master.hpp"
#include "shardstep/error.hpp"

namespace shardstep::detail {
namespace {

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

template <class W>
void join_all(std::span<const std::byte> weights, std::span<const std::byte> extras,
              std::span<std::byte> masters) {
  using Extra = typename Master<W>::Extra;
  const std::size_t count = masters.size() / sizeof(float);
  if (weights.size() != count * sizeof(W) || extras.size() != count * sizeof(Extra))
    throw ValueError("join_masters: expected as many weights and extras as masters");
  for (std::size_t i = 0; i < count; ++i) {
    W weight;
    Extra extra;
    std::memcpy(&weight, &weights[i * sizeof weight], sizeof weight);
    std::memcpy(&extra, &extras[i * sizeof extra], sizeof extra);
    const float master = Master<W>::join(weight, extra);
    std::memcpy(&masters[i * sizeof master], &master, sizeof master);
  }
}

}  // namespace

void settle(std::string_view call, const std::string& name, const Tensor& tensor, Stream stream) {
  check_memory({call, "tensor", &name}, tensor.view());
  check_whole_bytes({call, "tensor", &name}, tensor.dtype());
  tensor.order_before(stream);
  backend_for(tensor.device()).synchronize(stream);
}

Tray::Tray(Device device, std::int64_t bytes)
    : bytes_(bytes), memory_(backend_for(device).allocate_shared(bytes)) {}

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
    const Interval part{stretch.first / width, (stretch.first + stretch.bytes) / width};
    void* here = advance(data(), stretch.at);
    if (is_row_major(tensor.view())) {
      copy_flat(tensor.view(), part, here, !outward, {});
      continue;
    }
    Buffer& packed = packed_[to_string(tensor.device())];
    if (!packed) packed = backend.allocate(bytes_);
    if (outward) backend.transfer(packed.get(), here, stretch.bytes, {});
    copy_flat(tensor.view(), part, packed.get(), !outward, {});
    if (!outward) backend.transfer(here, packed.get(), stretch.bytes, {});
  }
  if (busy != nullptr) busy->synchronize({});
}

void join_masters(DType dtype, std::span<const std::byte> weights,
                  std::span<const std::byte> extras, std::span<std::byte> masters) {
  if (dtype == kBFloat16) return join_all<BFloat16>(weights, extras, masters);
  if (dtype == kFloat16) return join_all<Float16>(weights, extras, masters);
  throw TypeError(cat("join_masters: got ", to_string(dtype), ", expected bfloat16 or float16"));
}

}  // namespace shardstep::detail
