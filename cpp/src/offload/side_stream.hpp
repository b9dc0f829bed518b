// A stream of the optimizer's own, for copies that run beside the caller's work.
#pragma once

#include "base/backend.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

class SideStream : NonCopyable {
 public:
  explicit SideStream(Backend& backend)
      : backend_(&backend), handle_(backend.make_stream()), mark_(backend.make_event()) {}

  // The memory that its work uses may be freed next.
  ~SideStream() {
    try {
      backend_->synchronize(get());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // A device that has failed has also stopped.
    }
  }

  Stream get() const { return {handle_.get()}; }
  // Makes its later work wait for what is now queued on `other`, and the reverse.
  void follow(Stream other) const { order(other, get()); }
  void precede(Stream other) const { order(get(), other); }

 private:
  void order(Stream first, Stream second) const {
    mark_->record(first);
    mark_->order_before(second);
  }

  Backend* backend_;
  std::shared_ptr<void> handle_;
  std::shared_ptr<Event> mark_;
};

}  // namespace shardstep
