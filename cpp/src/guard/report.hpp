// The host's side of one step's decision.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/backend.hpp"
#include "shardstep/optimizer.hpp"

namespace shardstep {

// The optimizer's communicator, and that of its peers.
using StepComms = std::array<std::optional<Communicator>, 2>;

// The guard's schedule: a run of steps is told at these lengths.
inline bool is_power_of_ten(std::int64_t count) {
  while (count >= 10 && count % 10 == 0) count /= 10;
  return count == 1;
}

// Reads the decision from memory that a later step will reuse, and so copies it on first use.
class Report::Outcome {
 public:
  // The device writes a Decision and then a Finding for each name, all before `done`.
  struct Source {
    Buffer memory;
    const Decision* decision;
    const Finding* findings;
    const Change* changes;  // Likewise, if it tracks them and does not skip.
    std::shared_ptr<Event> done;
    StepComms comms;        // If one of these has failed, the decision means nothing.
    bool replayed = false;  // A graph writes it again and again, and it is never copied for good.
  };

  Outcome(std::shared_ptr<const std::vector<std::string>> names, Source source);
  // Of a step that has been read.
  Outcome(std::vector<std::string> names, const Decision& decision, std::vector<Finding> findings,
          std::optional<std::vector<Change>> changes);

  const std::vector<std::string>& names() const { return *names_; }
  // These wait for the step.
  Decision decision();
  std::vector<Finding> findings();
  std::optional<Norms> norms(double Change::* squares);
  std::vector<std::string> offenders();
  // What went wrong and in which tensors, if the gradients' values caused a skip.
  std::optional<std::string> complaint();

 private:
  // With the mutex held.
  void fetch();

  std::shared_ptr<const std::vector<std::string>> names_;
  std::mutex mutex_;
  std::optional<Source> source_;
  Decision decision_{};
  std::vector<Finding> findings_;
  std::optional<std::vector<Change>> changes_;
};

}  // namespace shardstep
