// The guard's counters, and the event that ends the latest step. An optimizer's engines on one
// device share them, so a graph that holds an earlier engine's step keeps it true as well.
#pragma once

#include "base/table.hpp"

namespace shardstep {

class GuardState : NonCopyable {
 public:
  GuardState(Backend& backend, const Counters& counters, Stream stream)
      : last_step_(backend.make_event()),
        device_(backend, 1),
        shown_(backend.allocate_shared(bytes_of<Counters>(1))),
        history_(backend, 1),
        shown_history_(backend.allocate_shared(bytes_of<NormHistory>(1))) {
    write(counters, stream);
    write_norms({}, stream);
  }

  const std::shared_ptr<Event>& last_step() const { return last_step_; }
  Counters* on_device() const { return device_.data(); }
  // A copy in host memory, which the guard keeps up.
  Counters* shown() const { return static_cast<Counters*>(shown_.get()); }

  // Both wait for the last step.
  Counters read() const {
    last_step_->wait();
    return *shown();
  }
  void write(const Counters& counters, Stream stream) {
    last_step_->wait();
    device_.write({counters}, stream);
    *shown() = counters;
  }

  SpikeTest spike_test(double sigmas) const { return {sigmas, history_.data(), shown_history()}; }
  // These wait too. The oldest norm is the first.
  std::vector<double> read_norms() const {
    last_step_->wait();
    std::vector<double> norms(shown_history()->size());
    for (int i = 0; i < std::ssize(norms); ++i) norms[i] = shown_history()->at(i);
    return norms;
  }
  void write_norms(const std::vector<double>& norms, Stream stream) {
    last_step_->wait();
    NormHistory history;
    for (const double norm : norms) history.enter(history.entered, norm);
    history_.write({history}, stream);
    *shown_history() = history;
  }

  bool in_graphs = false;  // Steps may then run without the host's knowing.
  bool defined = true;     // False from a call's first write to its last.

 private:
  NormHistory* shown_history() const { return static_cast<NormHistory*>(shown_history_.get()); }

  std::shared_ptr<Event> last_step_;
  DeviceArray<Counters> device_;
  Buffer shown_;
  DeviceArray<NormHistory> history_;
  Buffer shown_history_;
};

}  // namespace shardstep
