// Staging memory on the device, which pieces of host memory pass through in turn. Copies in, the
// caller's kernels and copies out each have a stream, so all three overlap.
#pragma once

#include <deque>
#include <vector>

#include "base/layout.hpp"
#include "base/memory.hpp"
#include "offload/side_stream.hpp"

namespace shardstep {

// Some bytes of an array in offloaded memory.
struct HostRange {
  void* data;
  std::int64_t bytes;
  bool written;  // It is copied out again.
  bool begins_array;
  bool ends_array;
  std::intptr_t* shift;  // Is told how far its copy lies from it.
};

class Ring {
 public:
  // The most that a range takes beyond its own bytes.
  static constexpr std::int64_t kPadding = 512;

  Ring(Device device, Memory memory, std::int64_t bytes);

  // Takes the memory, and gives it back if it is borrowed.
  void prepare(Stream stream);
  void finish();

  // No later copy starts before the work that is now queued on `stream` has run.
  void begin(Stream stream);
  // Queues the copies of one piece, and makes `stream` wait for them. It may be the next piece
  // only once `send` has been called, and may not have bytes that an earlier one is still sending.
  void fetch(std::vector<HostRange>& ranges, Stream stream);
  // Copies that piece's written ranges out, behind the work on `stream`.
  void send(Stream stream);
  // Makes `stream` wait for all copies.
  void land(Stream stream) const;

 private:
  // Neighbouring ranges, as one copy.
  struct Run {
    HostRange range;
    std::int64_t at;  // In its piece.
  };

  // A piece that may still be on its way out.
  struct Occupied {
    Interval bytes;
    std::shared_ptr<Event> left;
  };

  std::int64_t lay_out(std::vector<HostRange>& ranges);
  void make_room(std::int64_t bytes);
  void* staged(const Run& run) const { return advance(buffer_.get(), piece_.start + run.at); }

  Device device_;
  Backend* backend_;
  Memory memory_;
  std::int64_t bytes_;
  Buffer buffer_;
  Interval piece_;  // The latest.
  std::vector<Run> runs_;
  std::deque<Occupied> occupied_;  // The oldest first.
  std::vector<std::shared_ptr<Event>> spare_events_;
  SideStream in_;
  SideStream out_;
};

}  // namespace shardstep
