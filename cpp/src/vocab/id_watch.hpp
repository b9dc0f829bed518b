// Finds ids outside the vocabulary. On a GPU that must not make the host wait for the call, and yet
// all ranks must throw from the same one. So a call's report is read when the second call of any
// one kind after it begins.
#pragma once

#include <array>
#include <deque>
#include <mutex>

#include "base/table.hpp"
#include "kernels/vocab.hpp"

namespace shardstep {

class IdWatch : NonCopyable {
 public:
  enum class Kind : std::uint8_t { kForward, kBackward, kLoss, kHead };

  struct Call {
    Kind kind;
    const Ids* ids;
    std::optional<std::int64_t> exempt;
    Stream stream;
  };

  IdWatch(Device device, std::int64_t vocab_size);

  // Throws what is due, and then lets `launch` queue a kernel that sounds the alarm it is given.
  template <class Launch>
  void watch(const Call& call, Launch launch) {
    const std::scoped_lock lock(mutex_);
    const std::optional<std::size_t> slot = begin(call);
    launch(slot ? Alarm{worst_.data() + *slot, raised() + *slot} : Alarm{});
    if (slot && *slot < kRing) {
      events_[*slot]->record(call.stream);
      waiting_.push_back({call.kind, *slot, {}});
    }
  }

  // Waits for every call, and throws for the first that met a bad id.
  void check();

 private:
  static constexpr std::size_t kKinds = 4;
  // A call waits behind at most one of each kind. After the ring comes a slot for each kind that
  // CUDA graphs share, and only `check` reads.
  static constexpr std::size_t kRing = 8;

  struct Waiting {
    Kind kind;
    std::size_t slot;
    std::array<bool, kKinds> followed;
  };

  std::optional<std::size_t> begin(const Call& call);
  void drain();
  [[noreturn]] void fail(Kind kind, std::int64_t id) const;
  std::int32_t* raised() const { return static_cast<std::int32_t*>(raised_.get()); }

  Device device_;
  Backend* backend_;
  std::int64_t vocab_size_;
  DeviceArray<std::uint64_t> worst_;
  Buffer raised_;
  std::array<std::shared_ptr<Event>, kRing> events_;
  std::deque<Waiting> waiting_;
  std::size_t next_ = 0;
  std::mutex mutex_;
};

}  // namespace shardstep
