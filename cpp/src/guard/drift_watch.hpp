// Notices ranks that should agree and do not: replicas' gradients, and options.
#pragma once

#include <string>
#include <vector>

#include "guard/report.hpp"

namespace shardstep {

class DriftWatch {
 public:
  // Takes each finished step in order, and appends what there is to say of it.
  void observe(Report::Outcome& step, std::vector<std::string>& warnings);

 private:
  // The steps so far in which each was seen.
  std::int64_t unlike_replicas_ = 0;
  std::int64_t unlike_options_ = 0;
};

}  // namespace shardstep
