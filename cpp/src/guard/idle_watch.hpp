// Notices a run that looks healthy and learns nothing, from decisions that the host reads anyway.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "guard/report.hpp"
#include "params/catalog.hpp"

namespace shardstep {

class IdleWatch {
 public:
  // Goes on with the counts of `previous`, if there is one.
  IdleWatch(const Catalog& catalog, const IdleWatch* previous);

  // Takes each finished step in order, and appends what there is to say of it.
  void observe(Report::Outcome& step, bool zero_rates, std::vector<std::string>& warnings);

 private:
  static constexpr std::int64_t kPatience = 100;

  struct History {
    std::int64_t empty_in_a_row = 0;
    std::int64_t futile_in_a_row = 0;
    bool any_signal = false;  // Whether a gradient has ever been other than zero.
    // Each parameter's applied steps before its first gradient. At kPatience it is no longer
    // counted.
    std::unordered_map<std::string, std::int64_t> waited;
  };

  struct Waiting {
    std::size_t row;      // In the catalog.
    std::int64_t* steps;  // In the history.
  };

  // Why an applied step moved no weight towards a lower loss, or null.
  const char* futility(bool zero_rates) const;
  // The parameters whose patience ends with this step.
  std::vector<std::string> neglected(Report::Outcome& step);

  std::shared_ptr<History> history_;
  std::vector<Waiting> waiting_;
};

}  // namespace shardstep
