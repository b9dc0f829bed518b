#include "shardstep/tensor.hpp"

#include "base/backend.hpp"
#include "base/checks.hpp"
#include "base/copy.hpp"
#include "base/layout.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

void check_conversion(std::string_view call, DType from, DType to) {
  if (from != to && !(scalar_of(from) && scalar_of(to))) {
    throw TypeError(cat(call, ": cannot convert ", to_string(from), " to ", to_string(to),
                        "; only float64, float32, bfloat16 and float16 convert"));
  }
  check_whole_bytes({call, "the source"}, from);
}

}  // namespace

std::int64_t TensorView::size() const {
  std::int64_t size = 1;
  for (const std::int64_t extent : shape) size *= extent;
  return size;
}

Tensor::Tensor(const TensorView& view, std::shared_ptr<void> owner)
    : storage_(std::make_shared<Storage>(Storage{std::move(owner), nullptr})),
      data_(view.data),
      dtype_(view.dtype),
      device_(view.device),
      shape_(view.shape.begin(), view.shape.end()),
      strides_(view.strides.begin(), view.strides.end()),
      read_only_(view.read_only) {
  if (strides_.empty()) strides_ = row_major_strides(shape_);
}

Tensor Tensor::empty(const Shape& shape, DType dtype, Device device) {
  return uninitialised("empty", shape, dtype, device);
}

Tensor Tensor::zeros(const Shape& shape, DType dtype, Device device, Stream stream) {
  Tensor tensor = uninitialised("zeros", shape, dtype, device);
  Backend& backend = backend_for(device);
  backend.clear(tensor.data(), tensor.size() * dtype.bytes(), stream);
  backend.synchronize(stream);
  return tensor;
}

Tensor Tensor::to(Device device, DType dtype, Stream stream) const {
  if (device == device_ && dtype == dtype_) return *this;
  check_conversion("to", dtype_, dtype);
  Tensor copy = uninitialised("to", shape_, dtype, device);
  copy.copy_from(*this, stream);
  return copy;
}

void Tensor::copy_from(const Tensor& source, Stream stream) const {
  check_memory({"copy_from", "the source"}, source.view());
  check_memory({"copy_from", "the target"}, view());
  check_shape({"copy_from", "the source"}, source.view(), shape_);
  check_conversion("copy_from", source.dtype_, dtype_);
  if (read_only_) throw ValueError("copy_from: the target is read-only");
  if (!is_injective(view())) throw ValueError("copy_from: the target's elements overlap");
  if (size() == 0) return;

  for (const Tensor* each : {this, &source}) {
    // The default stream of the tensor's own GPU is the one that a copy between two GPUs uses.
    each->order_before(on_two_gpus(*this, source) ? Stream{} : stream);
  }
  copy_elements(*this, source, stream);
}

Tensor Tensor::reinterpret(DType dtype) const {
  if (dtype.bits * dtype.lanes != dtype_.bits * dtype_.lanes) {
    throw TypeError(cat("cannot reinterpret ", to_string(dtype_), " as ", to_string(dtype),
                        ", whose elements have another size"));
  }
  Tensor other = *this;
  other.dtype_ = dtype;
  return other;
}

void Tensor::order_before(Stream stream) const {
  if (!storage_->last_write) return;
  // The host reads offloaded state itself, and knows no streams.
  device_.is_cuda() ? storage_->last_write->order_before(stream) : storage_->last_write->wait();
}

void Tensor::record_write(Stream stream) const {
  // An optimizer shares one event among its tensors.
  if (storage_->last_write.use_count() != 1)
    storage_->last_write = backend_for(device_).make_event();
  storage_->last_write->record(stream);
}

}  // namespace shardstep
