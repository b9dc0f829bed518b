// When the user last pressed Ctrl-C. Collectives queued by then get only a few seconds more.
#pragma once

#include <atomic>
#include <chrono>

namespace shardstep {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the compiler initialises it.
inline constinit std::atomic<std::chrono::steady_clock::time_point> last_interrupt;
static_assert(decltype(last_interrupt)::is_always_lock_free, "a signal handler writes it");

}  // namespace shardstep
