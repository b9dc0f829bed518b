#include "shardstep/checkpoint.hpp"

#include "base/checks.hpp"
#include "base/table.hpp"
#include "comm/handshake.hpp"
#include "kernels/master.hpp"
#include "shardstep/error.hpp"

namespace shardstep::detail {
namespace {

void check_stretch(const Stretch& stretch, std::int64_t room, bool outward) {
  const Tensor& tensor = stretch.elements->tensor();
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

Elements::Elements(std::string_view call, const std::string& name, Tensor tensor, Stream stream)
    : tensor_(std::move(tensor)) {
  const ErrorLabel label{call, "tensor", &name};
  check_memory(label, tensor_.view());
  check_whole_bytes(label, tensor_.dtype());
  tensor_.order_before(stream);
  backend_for(tensor_.device()).synchronize(stream);
  if (!is_row_major(tensor_.view())) strided_ = std::make_shared<OwnedView>(tensor_.view(), stream);
}

Tray::Tray(Device device, std::int64_t bytes)
    : bytes_(bytes), memory_(backend_for(device).allocate_shared(bytes)) {}

// The default stream serves every thread, since each Elements has waited for its own.
void Tray::carry(std::span<const Stretch> stretches, bool outward) {
  for (const Stretch& stretch : stretches) check_stretch(stretch, bytes_, outward);
  Backend* busy = nullptr;
  for (const Stretch& stretch : stretches) {
    const Tensor& tensor = stretch.elements->tensor();
    Backend& backend = backend_for(tensor.device());
    if (busy != nullptr && busy != &backend) busy->synchronize({});
    busy = &backend;
    if (stretch.elements->strided_) {
      carry_strided(stretch, outward);
      continue;
    }
    void* there = advance(tensor.data(), stretch.first);
    void* here = advance(data(), stretch.at);
    backend.transfer(outward ? there : here, outward ? here : there, stretch.bytes, {});
  }
  if (busy != nullptr) busy->synchronize({});
}

void Tray::carry_strided(const Stretch& stretch, bool outward) {
  const Tensor& tensor = stretch.elements->tensor();
  Backend& backend = backend_for(tensor.device());
  Buffer& memory = packed_[to_string(tensor.device())];
  if (!memory) memory = backend.allocate(bytes_);
  const View packed{.data = memory.get()};
  const std::int64_t width = tensor.dtype().bytes();
  View spread = stretch.elements->strided_->get();
  spread.first = stretch.first / width;
  void* here = advance(data(), stretch.at);
  if (outward) {
    backend.transfer(packed.data, here, stretch.bytes, {});
    backend.copy({spread, packed, stretch.bytes / width, width}, {});
  } else {
    backend.copy({packed, spread, stretch.bytes / width, width}, {});
    backend.transfer(here, packed.data, stretch.bytes, {});
  }
}

void join_masters(DType dtype, std::span<const std::byte> weights,
                  std::span<const std::byte> extras, std::span<std::byte> masters) {
  if (dtype == kBFloat16) return join_all<BFloat16>(weights, extras, masters);
  if (dtype == kFloat16) return join_all<Float16>(weights, extras, masters);
  throw TypeError(cat("join_masters: got ", to_string(dtype), ", expected bfloat16 or float16"));
}

void agree(const Communicator& comm, std::string_view call, const Fields& fields) {
  Handshake(comm, call, {}).agree(fields);
}

std::vector<std::string> share(const Communicator& comm, std::string_view call,
                               const std::string& text) {
  return Handshake(comm, call, {}).share(text);
}

}  // namespace shardstep::detail
