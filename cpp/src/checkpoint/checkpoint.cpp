#include "shardstep/checkpoint.hpp"

#include "base/checks.hpp"
#include "base/interval_copy.hpp"
#include "base/vectorised.hpp"
#include "kernels/state_format.hpp"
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

// Adding the exponent's lowest bit carries into the sign only if all the exponent's bits are set.
template <class Bits>
SHARDSTEP_VECTORISED bool no_full_exponent(std::span<const std::byte> elements, Bits exponent) {
  const auto lowest = static_cast<Bits>(exponent & ~(exponent << 1U));
  Bits carried = 0;
  for (std::size_t i = 0; i < elements.size() / sizeof(Bits); ++i) {
    Bits bits;
    std::memcpy(&bits, &elements[i * sizeof bits], sizeof bits);
    carried |= static_cast<Bits>((bits & exponent) + lowest);
  }
  return carried < exponent + lowest;
}

template <class Format>
void join_all(std::span<const std::byte> weights, std::span<const std::byte> extras,
              std::span<std::byte> masters) {
  using W = typename Format::Weight;
  using Extra = typename Format::Extra;
  constexpr std::size_t kWidth = Format::kHasExtra ? sizeof(Extra) : 0;
  const std::size_t count = masters.size() / sizeof(float);
  if (weights.size() != count * sizeof(W) || extras.size() != count * kWidth)
    throw ValueError("join_masters: expected as many weights and extras as masters");
  for (std::size_t i = 0; i < count; ++i) {
    W weight;
    Extra extra{};
    std::memcpy(&weight, &weights[i * sizeof weight], sizeof weight);
    if constexpr (kWidth > 0) std::memcpy(&extra, &extras[i * kWidth], kWidth);
    // A bfloat16 weight that was set to zero keeps its old remainder, which would be a subnormal.
    if (std::is_same_v<W, BFloat16> && widen(weight) == 0) extra = 0;
    const float master = Format::join(weight, extra);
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

bool all_finite(DType dtype, std::span<const std::byte> elements) {
  if (dtype == kFloat32) return no_full_exponent(elements, kInfinityBits);
  if (dtype == kBFloat16) return no_full_exponent<std::uint16_t>(elements, 0x7F80);
  if (dtype == kFloat16) return no_full_exponent<std::uint16_t>(elements, 0x7C00);
  return true;
}

void join_masters(DType dtype, std::span<const std::byte> weights,
                  std::span<const std::byte> extras, std::span<std::byte> masters) {
  check_dtype({"join_masters", "the weight"}, dtype, {kBFloat16, kFloat16});
  const std::size_t bits = 16 + 16 * extras.size() / std::max<std::size_t>(weights.size(), 1);
  dispatch_master(
      {dtype == kFloat16 ? Scalar::kFloat16 : Scalar::kBFloat16, static_cast<std::uint8_t>(bits)},
      [&]<class Format>(Format) { join_all<Format>(weights, extras, masters); });
}

}  // namespace shardstep::detail
