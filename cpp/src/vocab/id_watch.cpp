#include "vocab/id_watch.hpp"

#include "base/text.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

IdWatch::IdWatch(Device device, std::int64_t vocab_size)
    : device_(device),
      backend_(&backend_for(device)),
      vocab_size_(vocab_size),
      worst_(*backend_, std::vector<std::uint64_t>(kRing + kKinds), {}),
      raised_(backend_->allocate_shared(bytes_of<std::int32_t>(worst_.size()))) {
  std::fill_n(raised(), worst_.size(), 0);
  for (auto& event : events_) event = backend_->make_event();
}

std::optional<std::size_t> IdWatch::begin(const Call& call) {
  const auto kind = static_cast<std::size_t>(call.kind);
  if (!device_.is_cuda()) {
    if (call.ids->ranks != nullptr && call.ids->ranks->differ()) fail(call.kind, Ids::kDiffering);
    std::uint64_t worst = 0;
    for (std::int64_t i = 0; i < call.ids->count; ++i) {
      const std::int64_t id = (*call.ids)[i];
      if (id != call.exempt) worst = std::max(worst, static_cast<std::uint64_t>(id));
    }
    if (std::cmp_greater_equal(worst, vocab_size_))
      fail(call.kind, static_cast<std::int64_t>(worst));
    return std::nullopt;
  }
  if (backend_->capturing(call.stream)) return kRing + kind;
  while (!waiting_.empty() && waiting_.front().followed.at(kind)) {
    events_.at(waiting_.front().slot)->wait();
    if (raised()[waiting_.front().slot] != 0) drain();
    waiting_.pop_front();
  }
  for (Waiting& each : waiting_) each.followed.at(kind) = true;
  return next_++ % kRing;
}

void IdWatch::check() {
  const std::scoped_lock lock(mutex_);
  drain();
}

void IdWatch::drain() {
  std::vector<Waiting> calls(waiting_.begin(), waiting_.end());
  for (const Waiting& call : calls) events_.at(call.slot)->wait();
  waiting_.clear();
  for (std::size_t kind = 0; kind < kKinds; ++kind)
    calls.push_back({static_cast<Kind>(kind), kRing + kind, {}});
  const auto first =
      std::ranges::find_if(calls, [&](const Waiting& call) { return raised()[call.slot] != 0; });
  if (first == calls.end()) return;
  const auto id = static_cast<std::int64_t>(worst_.read({})[first->slot]);
  worst_.write(std::vector<std::uint64_t>(worst_.size()), {});
  std::fill_n(raised(), worst_.size(), 0);
  fail(first->kind, id);
}

void IdWatch::fail(Kind kind, std::int64_t id) const {
  constexpr std::array kCalls{"forward", "backward", "cross_entropy", "linear_cross_entropy"};
  const char* call = kCalls.at(static_cast<std::size_t>(kind));
  const bool targets = kind == Kind::kLoss || kind == Kind::kHead;
  if (id == Ids::kDiffering) {
    throw IndexError(cat(call, ": the ranks were given different ", targets ? "targets" : "ids",
                         ", expected the same batch on all that share the vocabulary"));
  }
  throw IndexError(cat(call, targets ? ": a target is " : ": an id is ", id, ", expected 0 to ",
                       vocab_size_ - 1));
}

}  // namespace shardstep
