// What the Python package builds checkpoint files from. This is not part of the lasting API:
// optimizer.hpp has all that a C++ program needs to save and resume in a format of its own.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardstep/communicator.hpp"

namespace shardstep {
class OwnedView;
}

namespace shardstep::detail {

// A tensor of any dtype and strides, as the bytes of its elements in row-major order.
class Elements {
 public:
  // Waits for `stream`, and for any step that writes the tensor.
  Elements(std::string_view call, const std::string& name, Tensor tensor, Stream stream);

  const Tensor& tensor() const { return tensor_; }

 private:
  friend class Tray;

  Tensor tensor_;
  std::shared_ptr<const OwnedView> strided_;  // Null for a row-major tensor.
};

// Whole elements: `bytes` of them from the byte `first`, which lie in a tray from the byte `at`.
struct Stretch {
  const Elements* elements;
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
  void carry_strided(const Stretch& stretch, bool outward);

  std::int64_t bytes_;
  std::shared_ptr<void> memory_;
  std::map<std::string, std::shared_ptr<void>> packed_;  // By device, for strided tensors.
};

// The float32 values that 16-bit weights stand for, given their "master_remainder" or "master".
void join_masters(DType dtype, std::span<const std::byte> weights,
                  std::span<const std::byte> extras, std::span<std::byte> masters);

// Collective. Throws a ValueError that names the first label whose value differs between ranks.
void agree(const Communicator& comm, std::string_view call,
           const std::vector<std::pair<std::string, std::string>>& fields);
// Collective. Every rank's text, in rank order.
std::vector<std::string> share(const Communicator& comm, std::string_view call,
                               const std::string& text);

}  // namespace shardstep::detail
