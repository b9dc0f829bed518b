// The host memory that offloaded gradients lie in. It is used again from step to step, but never
// while the program still holds an earlier gradient there.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "params/param_table.hpp"

namespace shardstep {

class GradientHomes {
 public:
  // What a home for each trained parameter takes.
  static std::int64_t bytes_for(const ParamTable& params);

  // Returns memory that nobody else holds. The first call takes that of all the parameters.
  Buffer take(const ParamTable& params, const Param& param, std::int64_t bytes);

 private:
  struct Home {
    Buffer memory;
    std::int64_t bytes;
  };

  void reserve(const ParamTable& params);

  std::unordered_map<std::string, std::vector<Home>> homes_;  // By the parameter's name.
};

}  // namespace shardstep
