// What lies behind a Communicator handle.
#pragma once

#include <atomic>
#include <mutex>

#include "base/backend.hpp"
#include "shardstep/communicator.hpp"

namespace shardstep {

struct Communicator::Link {
  std::shared_ptr<Transport> transport;
  std::atomic<bool> closed = false;
  std::mutex stats_mutex;
  Buffer mailbox;  // For handshakes, on the transport's device.
  std::int64_t mailbox_bytes = 0;
};

// A bounded communicator is one more level over the same link.
struct Communicator::Level {
  std::shared_ptr<Link> link;
  std::shared_ptr<Level> inner;
  std::optional<std::int64_t> max_chunk_bytes;
  Stats stats;
};

}  // namespace shardstep
