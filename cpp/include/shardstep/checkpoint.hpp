// What the Python package builds checkpoint files from. This is not part of the lasting API:
// optimizer.hpp has all that a C++ program needs to save and resume in a format of its own.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "shardstep/tensor.hpp"

namespace shardstep::detail {

// Checks that a tray can carry the tensor, and waits for `stream` and any step that writes it.
void settle(std::string_view call, const std::string& name, const Tensor& tensor, Stream stream);

// `bytes` of a tensor's row-major elements from the byte `first`, in a tray from the byte `at`.
struct Stretch {
  const Tensor* tensor;
  std::int64_t first;
  std::int64_t bytes;
  std::int64_t at;
};

// Host memory between tensors and a file, for one thread. Its calls wait for their copies.
class Tray {
 public:
  // It serves any device, and `device` best.
  Tray(Device device, std::int64_t bytes);

  void* data() const { return memory_.get(); }
  std::int64_t bytes() const { return bytes_; }

  void fetch(std::span<const Stretch> stretches) { carry(stretches, false); }
  void deliver(std::span<const Stretch> stretches) { carry(stretches, true); }

 private:
  void carry(std::span<const Stretch> stretches, bool outward);

  std::int64_t bytes_;
  std::shared_ptr<void> memory_;
  std::map<std::string, std::shared_ptr<void>> packed_;  // By device, for strided tensors.
};

// Whether no element is a NaN or an infinity. Only float32, bfloat16 and float16 are looked at.
bool all_finite(DType dtype, std::span<const std::byte> elements);

// The float32 values that 16-bit weights stand for, given the extra state of each, if any.
void join_masters(DType dtype, std::span<const std::byte> weights,
                  std::span<const std::byte> extras, std::span<std::byte> masters);

}  // namespace shardstep::detail
