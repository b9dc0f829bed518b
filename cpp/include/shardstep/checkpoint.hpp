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

#include "shardstep/tensor.hpp"

namespace shardstep::detail {

// Checks that a buffer can carry the tensor, and waits for `stream` and any step that writes it.
void settle(std::string_view call, const std::string& name, const Tensor& tensor, Stream stream);

// `bytes` of a tensor's row-major elements from the byte `first`, in a buffer from the byte `at`.
struct ByteRange {
  const Tensor* tensor;
  std::int64_t first;
  std::int64_t bytes;
  std::int64_t at;
};

// Host memory between tensors and a file, for one thread. Its calls wait for their copies.
class HostBuffer {
 public:
  // It serves any device, and `device` best.
  HostBuffer(Device device, std::int64_t bytes);
  // For a whole snapshot: pages that are not yet pinned or touched, and that a fork does not copy.
  static HostBuffer unpinned(std::int64_t bytes);

  // Some of its memory, as a buffer for another thread.
  HostBuffer part(std::int64_t at, std::int64_t bytes) const;
  // Pins an unpinned buffer's pages while this object lives. No copy may straddle two that are
  // pinned.
  void pin(Device device);

  void* data() const { return memory_.get(); }
  std::int64_t bytes() const { return bytes_; }

  // Copies from the tensors.
  void fetch(std::span<const ByteRange> byte_ranges);

 private:
  HostBuffer(std::int64_t bytes, std::shared_ptr<void> memory)
      : bytes_(bytes), memory_(std::move(memory)) {}

  std::int64_t bytes_;
  std::shared_ptr<void> memory_;
  std::shared_ptr<void> pinned_;
  std::map<std::string, std::shared_ptr<void>> packed_;  // By device, for strided tensors.
};

// A digest of so many first elements of each settled tensor, which is alike on any device.
std::vector<std::uint64_t> digests(std::span<const std::pair<Tensor, std::int64_t>> tensors);

enum class Flaw : std::uint8_t { kNone, kInfinity, kNaN };

// Only floats of 16 bits or more are looked at.
Flaw worst_flaw(DType dtype, std::span<const std::byte> elements);

}  // namespace shardstep::detail
