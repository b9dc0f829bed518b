#include "guard/step_queue.hpp"

#include "base/text.hpp"

namespace shardstep {

StepQueue::StepQueue(Backend& backend, std::vector<std::string> names, std::int64_t staging_bytes,
                     Watches& watches)
    : names_(std::make_shared<const std::vector<std::string>>(std::move(names))),
      watches_(&watches) {
  const std::int64_t findings_at = bytes_of<Decision>(1);
  const std::int64_t changes_at = findings_at + bytes_of<Finding>(names_->size());
  const std::int64_t staging_at = changes_at + bytes_of<Change>(names_->size());
  const std::int64_t slot_bytes = round_up(staging_at + staging_bytes, 256);
  memory_ = backend.allocate_shared(slot_bytes * std::ssize(slots_));
  void* base = memory_.get();
  for (Slot& slot : slots_) {
    slot = {advance(base, staging_at), static_cast<Decision*>(base),
            static_cast<Finding*>(advance(base, findings_at)),
            static_cast<Change*>(advance(base, changes_at)), backend.make_event()};
    base = advance(base, slot_bytes);
  }
}

const StepQueue::Slot& StepQueue::acquire() {
  if (pending_.size() == kDepth) retire_oldest();
  return slots_.at(next_);
}

void StepQueue::release(Stream stream) {
  slots_.at(next_).done->record(stream);
  pending_.push_back({nullptr, slots_.at(next_).done.get(), {}});
  next_ = (next_ + 1) % kDepth;
}

std::shared_ptr<Report::Outcome> StepQueue::submit(Notes notes, const StepComms& comms,
                                                   Stream stream) {
  const Slot& slot = slots_.at(next_);
  release(stream);
  pending_.back().notes = notes;
  return pending_.back().outcome = std::make_shared<Report::Outcome>(
             names_,
             Report::Outcome::Source{memory_, slot.decision, slot.findings,
                                     notes.tracked ? slot.changes : nullptr, slot.done, comms});
}

std::shared_ptr<Report::Outcome> StepQueue::hand_to_graph(std::shared_ptr<Event> done,
                                                          bool tracked) {
  const Slot& slot = slots_.at(next_);
  *slot.decision = {};
  return std::make_shared<Report::Outcome>(names_,
                                           Report::Outcome::Source{memory_,
                                                                   slot.decision,
                                                                   slot.findings,
                                                                   tracked ? slot.changes : nullptr,
                                                                   std::move(done),
                                                                   {},
                                                                   true});
}

void StepQueue::poll() {
  while (!pending_.empty() && pending_.front().done->passed()) retire_oldest();
}

void StepQueue::drain() {
  while (!pending_.empty()) retire_oldest();
}

void StepQueue::retire_oldest() {
  const Pending& oldest = pending_.front();
  oldest.done->wait();
  const SkipCounts counts = oldest.outcome ? oldest.outcome->decision().counts : SkipCounts{};
  const std::int64_t run = counts.bad_in_a_row;
  const bool spike = oldest.outcome && oldest.outcome->decision().reason == Reason::kSpike;
  if ((oldest.notes.warn_if_bad || spike) && is_power_of_ten(run)) {
    if (const auto complaint = oldest.outcome->complaint()) {
      const std::string steps = run == 1 ? "a step" : cat(run, " steps in a row");
      // The total keeps messages distinct: Python shows a repeated warning only once.
      warnings_.push_back(
          cat("shardstep skipped ", steps, " (", counts.total, " in all): ", *complaint));
    }
  }
  if (oldest.outcome) watches_->idle.observe(*oldest.outcome, oldest.notes.zero_rates, warnings_);
  if (oldest.notes.with_ranks) watches_->drift->observe(*oldest.outcome, warnings_);
  pending_.pop_front();
}

}  // namespace shardstep
