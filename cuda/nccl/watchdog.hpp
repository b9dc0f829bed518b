// An NCCL communicator that never hangs. NCCL has no deadline of its own, and can be aborted safely
// only in non-blocking mode, where every call must be polled until it has reached its stream.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "nccl/nccl.hpp"
#include "runtime/cuda_backend.hpp"

namespace shardstep::cuda {

class WatchedComm : NonCopyable {
 public:
  using Call = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;

  explicit WatchedComm(const NcclOptions& options);
  ~WatchedComm();

  // Queues one NCCL call on `stream`, and watches it until the stream has passed it.
  void submit(const char* what, Stream stream, const Call& call);
  void check() const;
  void close();

 private:
  using Clock = std::chrono::steady_clock;

  struct Pending {
    const char* what;
    Clock::time_point queued;
    std::shared_ptr<Event> reached;
    std::shared_ptr<Event> done;
  };

  // Why to give up on a call that has waited for other ranks since `waiting`, if it is time to.
  std::optional<std::string> overdue(const char* what, Clock::time_point queued,
                                     Clock::time_point waiting) const;
  std::shared_ptr<Event> mark(Stream stream);
  // Polls until the last call has left ncclInProgress, or aborts and throws.
  void settle(const char* what, ncclResult_t result, Clock::time_point queued);
  ncclResult_t status();
  void abort(const std::string& why);
  // Destroys or aborts `comm`, and waits for that only so long.
  void release(ncclResult_t (*how)(ncclComm_t), ncclComm_t comm) const;
  void watch();
  // What has gone wrong with the oldest pending call, if anything.
  std::optional<std::string> inspect();

  const Nccl* nccl_ = &Nccl::get();
  NcclOptions options_;
  Backend* backend_;
  pid_t process_;

  std::timed_mutex nccl_mutex_;  // Held for each call into NCCL, and never while waiting.
  std::atomic<ncclComm_t> comm_ = nullptr;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Pending> pending_;
  std::vector<std::shared_ptr<Event>> spare_;
  std::string failure_;
  bool stopping_ = false;
  Clock::time_point last_progress_;  // The watcher's own: it has seen the oldest call run since.
  std::thread thread_;
};

}  // namespace shardstep::cuda
