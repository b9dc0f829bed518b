// Why a process may no longer want to wait for its other ranks.
#pragma once

#include <atomic>
#include <chrono>

namespace shardstep {

// When the user last pressed Ctrl-C. Collectives queued by then get only a few seconds more.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the compiler initialises it.
inline constinit std::atomic<std::chrono::steady_clock::time_point> last_interrupt;
static_assert(decltype(last_interrupt)::is_always_lock_free, "a signal handler writes it");

// The process is ending on an error, so communicators are aborted and not closed in order.
inline constinit std::atomic<bool> exit_is_failure;

inline void stop_waiting_for_ranks() {
  exit_is_failure = true;
  last_interrupt = std::chrono::steady_clock::now();
}

}  // namespace shardstep
