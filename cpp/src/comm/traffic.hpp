// What collectives cost one rank, as a communicator counts them and as plans predict them.
#pragma once

#include <cstdint>

namespace shardstep {

struct Traffic {
  std::int64_t calls = 0;
  std::int64_t bytes_sent = 0;

  static Traffic all_reduce(std::int64_t bytes, int world_size) {
    return {bytes > 0 ? 1 : 0, 2 * bytes * (world_size - 1) / world_size};
  }
  // A reduce-scatter or an all-gather, in which each rank's part has that size.
  static Traffic parts(std::int64_t bytes, int world_size) {
    return {bytes > 0 ? 1 : 0, bytes * (world_size - 1)};
  }
  Traffic operator+(const Traffic& other) const {
    return {calls + other.calls, bytes_sent + other.bytes_sent};
  }
};

}  // namespace shardstep
