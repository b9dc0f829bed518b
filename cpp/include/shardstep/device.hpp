// Where memory lies, and the queue that orders work on it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace shardstep {

struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  constexpr bool is_cuda() const { return kind == Kind::kCuda; }
  constexpr bool operator==(const Device&) const = default;
};

// "cpu" or "cuda:N". Plain "cuda" parses as the calling thread's current CUDA device.
std::string to_string(Device device);
Device parse_device(std::string_view name);

// A borrowed cudaStream_t; null is the legacy default stream. The CPU ignores it.
struct Stream {
  void* handle = nullptr;

  constexpr bool operator==(const Stream&) const = default;
};

// Makes later work on `second` wait for what is now queued on `first`. The host does not wait.
void order_streams(Device device, Stream first, Stream second);

// Whether work on `stream` now goes into a CUDA graph.
bool is_capturing(Device device, Stream stream);

// A call that waits for what is now queued on `stream`. Any thread may make it later.
std::function<void()> stream_waiter(Device device, Stream stream);

namespace detail {

// Gives so many bytes for work on a stream, and takes them back in that stream's order. If it gives
// null, the optimizer allocates them itself.
using Lender = std::function<std::shared_ptr<void>(Device, std::int64_t, Stream)>;

}  // namespace detail

}  // namespace shardstep
