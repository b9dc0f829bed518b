#include "nccl/watchdog.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>

#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cuda {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""us;

// After Ctrl-C, healthy ranks get this long to finish a call, so that the state can still be saved.
constexpr std::chrono::seconds kGrace{3};

WatchedComm::WatchedComm(const NcclOptions& options)
    : options_(options), backend_(&backend_for(options.device)), process_(getpid()) {
  ncclUniqueId id;
  std::memcpy(&id, options.unique_id.data(), sizeof id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const DeviceScope scope(options.device.index);
  const Clock::time_point start = Clock::now();
  ncclComm_t comm = nullptr;
  const ncclResult_t result =
      nccl_->CommInitRankConfig(&comm, options.world_size, id, options.rank, &config);
  comm_ = comm;
  settle("start-up", result, start);
  thread_ = std::thread([this] { watch(); });
}

WatchedComm::~WatchedComm() {
  try {
    close();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has been aborted instead.
  }
}

std::optional<std::string> WatchedComm::overdue(const char* what, Clock::time_point queued,
                                                Clock::time_point waiting) const {
  const Clock::time_point now = Clock::now();
  if (now - queued > std::chrono::duration<double>(options_.timeout)) {
    return cat("NCCL's ", what, " did not finish within ", options_.timeout,
               " s: a rank has died, stalled or made another call, such as accumulate for step");
  }
  const Clock::time_point interrupt = last_interrupt;
  if (interrupt > queued && now - std::max(interrupt, waiting) > kGrace)
    return cat("NCCL's ", what, " was interrupted while it waited for other ranks");
  return std::nullopt;
}

std::shared_ptr<Event> WatchedComm::mark(Stream stream) {
  std::shared_ptr<Event> event;
  if (const std::scoped_lock lock(mutex_); !spare_.empty()) {
    event = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!event) event = backend_->make_event();
  event->record(stream);
  return event;
}

void WatchedComm::submit(const char* what, Stream stream, const Call& call) {
  const DeviceScope scope(options_.device.index);
  if (backend_->capturing(stream)) {
    throw ValueError(
        cat(what, ": a CUDA graph cannot capture it, since its replays would have no deadline"));
  }
  // NCCL may launch from a thread of its own, whose per-thread stream is another. The legacy stream
  // is the same everywhere, and each of the two waits for the other.
  if (native(stream) == cudaStreamPerThread) stream = {};
  Pending pending{what, Clock::now(), mark(stream), nullptr};
  ncclResult_t result = ncclInvalidUsage;
  if (const std::scoped_lock lock(nccl_mutex_); ncclComm_t comm = comm_)
    result = call(comm, native(stream));
  settle(what, result, pending.queued);
  pending.done = mark(stream);
  const std::scoped_lock lock(mutex_);
  pending_.push_back(std::move(pending));
}

void WatchedComm::settle(const char* what, ncclResult_t result, Clock::time_point queued) {
  const Clock::time_point eager_until = Clock::now() + 1ms;
  std::optional<std::string> problem;
  while (result == ncclInProgress && !problem) {
    Clock::now() < eager_until ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
    result = status();
    if (result == ncclInProgress) problem = overdue(what, queued, queued);
  }
  if (problem) {
    abort(*problem);
  } else if (result != ncclSuccess) {
    abort(cat("NCCL's ", what, " failed: ", nccl_->GetErrorString(result), "; ",
              nccl_->GetLastError(nullptr)));
  } else if (const std::scoped_lock lock(nccl_mutex_); ncclComm_t comm = comm_) {
    // Older releases keep a finished call's state on this thread, where it would meet the next call
    // on any communicator, until this one is asked something.
    int ranks = 0;
    nccl_->CommCount(comm, &ranks);
  }
  check();
}

ncclResult_t WatchedComm::status() {
  const std::unique_lock lock(nccl_mutex_, 10ms);
  if (!lock) return ncclInProgress;
  ncclResult_t state = ncclInvalidUsage;
  if (ncclComm_t comm = comm_) nccl_->CommGetAsyncError(comm, &state);
  return state;
}

void WatchedComm::abort(const std::string& why) {
  // First the failure, so that whoever the abort frees will find it.
  if (const std::scoped_lock lock(mutex_); failure_.empty())
    failure_ = cat("rank ", options_.rank, ": ", why);
  // A caller that is stuck inside NCCL is freed by nothing else, so this does not wait for it.
  const std::unique_lock lock(nccl_mutex_, 2000ms);
  if (ncclComm_t comm = comm_.exchange(nullptr)) release(nccl_->CommAbort, comm);
}

void WatchedComm::release(ncclResult_t (*how)(ncclComm_t), ncclComm_t comm) const {
  // Either call may wait for the node's other ranks, for ever. What has to happen at once, the end
  // of NCCL's kernels, comes before that wait.
  std::packaged_task<void()> task([how, comm, index = options_.device.index] {
    const DeviceScope scope(index);
    how(comm);
  });
  const std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  done.wait_for(kGrace);
}

void WatchedComm::check() const {
  const std::scoped_lock lock(mutex_);
  if (!failure_.empty()) throw CommunicationError(failure_);
}

std::optional<std::string> WatchedComm::inspect() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (pending_.empty()) {
      last_progress_ = Clock::now();
      return std::nullopt;
    }
    const Pending oldest = pending_.front();
    lock.unlock();
    if (!oldest.done->passed()) {
      const ncclResult_t state = status();
      if (state != ncclSuccess && state != ncclInProgress)
        return cat("NCCL's ", oldest.what, " failed: ", nccl_->GetErrorString(state));
      if (!oldest.reached->passed()) last_progress_ = Clock::now();
      return overdue(oldest.what, oldest.queued, last_progress_);
    }
    last_progress_ = Clock::now();
    lock.lock();
    spare_.insert(spare_.end(), {oldest.reached, oldest.done});
    pending_.pop_front();
  }
}

void WatchedComm::watch() {
  std::optional<DeviceScope> scope;  // It covers the abort too.
  std::optional<std::string> problem;
  try {
    scope.emplace(options_.device.index);
    while (!(problem = inspect())) {
      std::unique_lock lock(mutex_);
      if (!failure_.empty() || (stopping_ && pending_.empty())) return;
      changed_.wait_for(lock, stopping_ ? 1ms : 50ms);
    }
  } catch (const std::exception& error) {
    problem = error.what();
  }
  abort(*problem);
}

void WatchedComm::close() {
  if (!thread_.joinable()) return;
  if (getpid() != process_) return thread_.detach();
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
  ncclComm_t comm = comm_;
  if (comm == nullptr) return;
  if (exit_is_failure) return abort("the process is ending on an error");

  // Finalising flushes what is still on its way to other ranks. If they have gone, nothing is lost.
  const DeviceScope scope(options_.device.index);
  ncclResult_t result = nccl_->CommFinalize(comm);
  const auto deadline =
      Clock::now() + std::chrono::duration<double>(std::min(options_.timeout, 10.0));
  while (result == ncclInProgress && Clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
    result = status();
  }
  comm_ = nullptr;
  release(result == ncclSuccess ? nccl_->CommDestroy : nccl_->CommAbort, comm);
}

}  // namespace shardstep::cuda
