// Takes gradients to host memory on streams of its own, while the backward pass goes on.
#pragma once

#include <deque>
#include <functional>

#include "offload/gradient_homes.hpp"
#include "offload/side_stream.hpp"

namespace shardstep {

// A dense gradient on the device, which the sink may write and keeps alive until it has left.
struct Departure {
  Tensor gradient;
  void* home = nullptr;  // For its bytes, in their own order.
  bool adds = false;     // The sum of both goes there.
  Chunks chunks;         // Of its elements.
  Stream stream;         // The one that made it, and on which its memory is used next.
};

class GradientSink : NonCopyable {
 public:
  // Is called with the stream on which the gradient, or the sum, is about to leave.
  using Measure = std::function<void(Stream)>;

  GradientSink(Device device, Memory memory);

  GradientHomes& homes() { return homes_; }
  // The home is not written before `after` has passed.
  void send(Departure departure, Event& after, const Measure& measure);
  // Makes `stream` wait for every gradient, and lets go of their device memory.
  void land(Stream stream);

 private:
  struct Leaving {
    Departure departure;
    std::shared_ptr<Event> left;
  };

  void add_and_copy(const Departure& departure);
  void copy_out(const Departure& departure, Interval elements) const;
  void release_oldest();

  Device device_;
  Backend* backend_;
  Memory memory_;
  GradientHomes homes_;
  std::deque<Leaving> leaving_;
  std::int64_t leaving_bytes_ = 0;
  Buffer earlier_;  // A slice of what a home holds, on its way to being added.
  SideStream work_;
  SideStream out_;
};

}  // namespace shardstep
