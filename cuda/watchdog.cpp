#include "watchdog.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "shardstep/error.hpp"
#include "text.hpp"

namespace shardstep::cuda {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""us;

WatchedComm::WatchedComm(const NcclOptions& options)
    : options_(options), backend_(&backend_for(options.device)), process_(getpid()) {
  ncclUniqueId id;
  std::memcpy(&id, options.unique_id.data(), sizeof id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const DeviceScope scope(options.device.index);
  ncclComm_t comm = nullptr;
  const ncclResult_t result =
      nccl_->CommInitRankConfig(&comm, options.world_size, id, options.rank, &config);
  comm_ = comm;
  settle("start-up", result, after(options.timeout));
  thread_ = std::thread([this] { watch(); });
}

WatchedComm::~WatchedComm() {
  try {
    close();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has been aborted instead.
  }
}

WatchedComm::Clock::time_point WatchedComm::after(double seconds) const {
  const std::chrono::duration<double> wait(std::min({seconds, options_.timeout, 1e8}));
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(wait);
}

std::string WatchedComm::late(const char* what) const {
  return cat("NCCL's ", what, " did not finish within ", options_.timeout,
             " s: a rank has died, stalled or made another call");
}

void WatchedComm::submit(const char* what, Stream stream,
                         const std::function<ncclResult_t(ncclComm_t)>& call) {
  const Clock::time_point deadline = after(options_.timeout);
  const DeviceScope scope(options_.device.index);
  ncclResult_t result = ncclInvalidUsage;
  if (const std::scoped_lock lock(nccl_mutex_); ncclComm_t comm = comm_) result = call(comm);
  settle(what, result, deadline);

  std::shared_ptr<Event> done;
  if (const std::scoped_lock lock(mutex_); !spare_.empty()) {
    done = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!done) done = backend_->make_event();
  done->record(stream);
  const std::scoped_lock lock(mutex_);
  pending_.push_back({what, std::move(done), deadline});
}

void WatchedComm::settle(const char* what, ncclResult_t result, Clock::time_point deadline) {
  const Clock::time_point eager_until = Clock::now() + 1ms;
  while (result == ncclInProgress && Clock::now() < deadline) {
    Clock::now() < eager_until ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
    result = status();
  }
  if (result == ncclInProgress) {
    abort(late(what));
  } else if (result != ncclSuccess) {
    abort(cat("NCCL's ", what, " failed: ", nccl_->GetErrorString(result), "; ",
              nccl_->GetLastError(nullptr)));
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
  if (ncclComm_t comm = comm_.exchange(nullptr)) nccl_->CommAbort(comm);
}

void WatchedComm::check() const {
  const std::scoped_lock lock(mutex_);
  if (!failure_.empty()) throw CommunicationError(failure_);
}

std::optional<std::string> WatchedComm::inspect() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (pending_.empty()) return std::nullopt;
    const Pending oldest = pending_.front();
    lock.unlock();
    if (!oldest.done->passed()) {
      const ncclResult_t state = status();
      if (state != ncclSuccess && state != ncclInProgress)
        return cat("NCCL's ", oldest.what, " failed: ", nccl_->GetErrorString(state));
      return Clock::now() > oldest.deadline ? std::optional(late(oldest.what)) : std::nullopt;
    }
    lock.lock();
    spare_.push_back(oldest.done);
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

  // Finalising flushes what is still on its way to other ranks. If they have gone, nothing is lost.
  const DeviceScope scope(options_.device.index);
  ncclResult_t result = nccl_->CommFinalize(comm);
  for (const Clock::time_point deadline = after(10);
       result == ncclInProgress && Clock::now() < deadline;) {
    std::this_thread::sleep_for(1ms);
    result = status();
  }
  comm_ = nullptr;
  (result == ncclSuccess ? nccl_->CommDestroy : nccl_->CommAbort)(comm);
}

}  // namespace shardstep::cuda
