// Where the memory of a parameter's state comes from.
#pragma once

#include <string_view>

#include "params/param_table.hpp"

namespace shardstep {

// Leaves each trained parameter with the state of its slots: what it was given, where that can be
// used in place, and one new allocation for the rest.
void allocate_state(std::string_view call, ParamTable& params, Stream stream);

}  // namespace shardstep
