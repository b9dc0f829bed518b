// Where an optimizer's state, sums and scratch come from: the device itself, or the program's own
// allocator. Under offload, state and sums lie in host memory instead.
#pragma once

#include <utility>

#include "base/backend.hpp"
#include "shardstep/device.hpp"
#include "shardstep/offload.hpp"

namespace shardstep {

class Memory {
 public:
  Memory() = default;
  explicit Memory(detail::Lender lender, Offload offload = Offload::kNone)
      : lender_(std::move(lender)), offload_(offload) {}

  Offload offload() const { return offload_; }
  bool offloads() const { return offload_ != Offload::kNone; }
  // Where the state of weights on `device` lies.
  Device home(Device device) const { return offloads() ? Device::cpu() : device; }
  // The same allocator, without offload.
  Memory resident() const { return Memory(lender_); }

  // Borrowed memory is quick to take, and may go back as soon as its work is queued.
  bool borrowed() const { return static_cast<bool>(lender_); }

  // For work on `stream`.
  Buffer allocate(Device device, std::int64_t bytes, Stream stream) const {
    Backend& backend = backend_for(device);
    Buffer lent;
    if (lender_) lent = backend.apart_from_captures([&] { return lender_(device, bytes, stream); });
    return lent ? lent : backend.allocate(bytes);
  }

  // The same, with its clearing queued.
  Buffer zeros(Device device, std::int64_t bytes, Stream stream) const {
    Buffer buffer = allocate(device, bytes, stream);
    backend_for(device).clear(buffer.get(), bytes, stream);
    return buffer;
  }

 private:
  detail::Lender lender_;
  Offload offload_ = Offload::kNone;
};

}  // namespace shardstep
