// The steps that the device has not finished, each with the shared memory that it talks through.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/table.hpp"
#include "guard/drift_watch.hpp"
#include "guard/idle_watch.hpp"
#include "guard/report.hpp"

namespace shardstep {

class StepQueue {
 public:
  // How far the host may run ahead of the device, and so how late a warning can be.
  static constexpr std::size_t kDepth = 8;

  struct Slot {
    void* staging;
    Decision* decision;
    Finding* findings;
    Change* changes;
    std::shared_ptr<Event> done;
  };

  // What the host knows of a step, for its warnings and its report.
  struct Notes {
    bool warn_if_bad = false;
    bool zero_rates = false;
    bool with_ranks = false;
    bool tracked = false;
  };

  struct Watches {
    IdleWatch idle;
    std::shared_ptr<DriftWatch> drift;
  };

  // The watches outlive it, and are shown every step that is submitted.
  StepQueue(Backend& backend, std::vector<std::string> names, std::int64_t staging_bytes,
            Watches& watches);

  // The slot for the next step. Waits if all are in use.
  const Slot& acquire();
  // Marks the end of the step that used that slot.
  std::shared_ptr<Report::Outcome> submit(Notes notes, const StepComms& comms, Stream stream);
  // For a step that went into a graph, whose replays each use that slot and then record `done`.
  std::shared_ptr<Report::Outcome> hand_to_graph(std::shared_ptr<Event> done, bool tracked);
  // Gives up the acquired slot, whose staging memory the stream may still read.
  void release(Stream stream);

  // Looks at the steps that have finished; drain first waits for all.
  void poll();
  void drain();
  std::vector<std::string> take_warnings() { return std::exchange(warnings_, {}); }

 private:
  struct Pending {
    std::shared_ptr<Report::Outcome> outcome;
    Event* done;
    Notes notes;
  };

  void retire_oldest();

  std::shared_ptr<const std::vector<std::string>> names_;
  Watches* watches_;
  Buffer memory_;
  std::array<Slot, kDepth> slots_{};
  std::size_t next_ = 0;
  std::deque<Pending> pending_;
  std::vector<std::string> warnings_;
};

}  // namespace shardstep
