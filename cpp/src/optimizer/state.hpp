// What state each rule keeps, and where it comes from.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/tables.hpp"
#include "params/param_table.hpp"

namespace shardstep {

// The state of each entry: what `groups` supplies, and one new allocation for the rest.
std::vector<State> make_states(std::string_view call, const std::vector<Group>& groups,
                               const ParamTable& params, Stream stream);

std::int64_t state_bytes_per_element(DType dtype, const Rule& rule);

// Everything in a row but the weight.
TensorRow row_for(const Entry& entry, const State& state);

}  // namespace shardstep
