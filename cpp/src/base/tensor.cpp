#include "shardstep/tensor.hpp"

#include "base/backend.hpp"
#include "base/checks.hpp"
#include "base/layout.hpp"
#include "base/table.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

Tensor uninitialised(std::string_view call, const Shape& shape, DType dtype, Device device) {
  // Any aligned address will do for checking the shape.
  alignas(16) char somewhere = 0;
  TensorView view{&somewhere, dtype, device, shape};
  check_memory({call, "the new tensor"}, view);
  Buffer memory = backend_for(device).allocate(view.size() * dtype.bytes());
  view.data = memory.get();
  return Tensor(view, std::move(memory));
}

void check_conversion(std::string_view call, DType from, DType to) {
  if (from != to && !(scalar_of(from) && scalar_of(to))) {
    throw TypeError(cat(call, ": cannot convert ", to_string(from), " to ", to_string(to),
                        "; only float64, float32, bfloat16 and float16 convert"));
  }
  check_whole_bytes({call, "the source"}, from);
}

bool same_bytes(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && is_row_major(a.view()) && is_row_major(b.view());
}

// The tensors are apart, and on one device unless they have the same bytes.
void copy_directly(const Tensor& to, const Tensor& from, Stream stream) {
  Backend& backend = backend_for(to.device().is_cuda() ? to.device() : from.device());
  if (same_bytes(to, from)) {
    backend.transfer(to.data(), from.data(), to.size() * to.dtype().bytes(), stream);
    backend.synchronize(stream);
    return;
  }
  const OwnedView target(to.view(), stream);
  const OwnedView source(from.view(), stream);
  const std::int64_t raw_bytes = to.dtype() == from.dtype() ? to.dtype().bytes() : 0;
  backend.copy({target.get(), source.get(), to.size(), raw_bytes}, stream);
  backend.synchronize(stream);
}

Tensor packed_copy(const Tensor& from, Device device, Stream stream) {
  Tensor copy = uninitialised("copy_from", from.shape(), from.dtype(), device);
  copy_directly(copy, from, stream);
  return copy;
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

  // A stream belongs to one GPU: the target's, if there are two.
  const bool two_gpus = device_.is_cuda() && source.device_.is_cuda() && device_ != source.device_;
  const Stream source_stream = two_gpus ? Stream{} : stream;
  order_before(stream);
  source.order_before(source_stream);

  Tensor from = source;
  if (from.device_ != device_) {
    if (!is_row_major(from.view())) from = packed_copy(from, from.device_, source_stream);
    backend_for(from.device_).synchronize(source_stream);
    if (!same_bytes(*this, from)) from = packed_copy(from, device_, stream);
  } else if (extent_of(view()).overlaps(extent_of(from.view()))) {
    from = packed_copy(from, device_, stream);
  }
  copy_directly(*this, from, stream);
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
  if (storage_->last_write) storage_->last_write->order_before(stream);
}

void Tensor::record_write(Stream stream) const {
  // An optimizer shares one event among its tensors.
  if (storage_->last_write.use_count() != 1)
    storage_->last_write = backend_for(device_).make_event();
  storage_->last_write->record(stream);
}

}  // namespace shardstep
