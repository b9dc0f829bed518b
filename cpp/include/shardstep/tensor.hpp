// Strided arrays on a CPU or a GPU: TensorView describes one, Tensor also keeps it alive.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardstep/device.hpp"
#include "shardstep/dtype.hpp"

namespace shardstep {

class Event;

using Shape = std::vector<std::int64_t>;

// Owns nothing: neither the data nor the arrays behind `shape` and `strides`.
struct TensorView {
  void* data = nullptr;
  DType dtype{};
  Device device{};
  std::span<const std::int64_t> shape{};
  std::span<const std::int64_t> strides{};  // In elements. Empty means row-major.
  bool read_only = false;

  std::int64_t size() const;
};

// A handle: copies share the memory. zeros, to and copy_from queue their work on the given stream,
// behind any step that writes the tensors, and return when it is done. Between two GPUs, the stream
// may belong to either.
class Tensor {
 public:
  // Copies the description. The memory must outlive the handles, which `owner` can see to.
  explicit Tensor(const TensorView& view, std::shared_ptr<void> owner = {});

  // Its values are not set.
  static Tensor empty(const Shape& shape, DType dtype, Device device = {});
  static Tensor zeros(const Shape& shape, DType dtype, Device device = {}, Stream stream = {});

  // This tensor if it already matches, else a row-major copy. Only floating types convert.
  Tensor to(Device device, DType dtype, Stream stream = {}) const;
  // `source` has this shape, and any device and strides.
  void copy_from(const Tensor& source, Stream stream = {}) const;
  // The same bits under another type of the same width.
  Tensor reinterpret(DType dtype) const;

  // Makes later work on `stream` wait for any step that writes this tensor. For a tensor in host
  // memory, the call itself waits.
  void order_before(Stream stream) const;
  // Has `order_before` wait for what is now queued on `stream` instead.
  void record_write(Stream stream) const;

  void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  bool read_only() const { return read_only_; }
  std::int64_t size() const { return view().size(); }

  // Valid while this handle lives.
  TensorView view() const { return {data_, dtype_, device_, shape_, strides_, read_only_}; }

 private:
  friend class Engine;

  struct Storage {
    std::shared_ptr<void> owner;
    std::shared_ptr<Event> last_write;
  };

  std::shared_ptr<Storage> storage_;
  void* data_;
  DType dtype_;
  Device device_;
  Shape shape_;
  Shape strides_;
  bool read_only_;
};

}  // namespace shardstep
