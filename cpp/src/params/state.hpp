// Gives each trained parameter its state.
#pragma once

#include <string_view>

#include "params/param_table.hpp"

namespace shardstep {

// Collective. ZeRO's intervals depend on what is trained now and on nothing earlier, so that a
// restarted job has the same ones. When that changes, this moves the given state to its new ranks.
void transfer_state(std::string_view call, ParamTable& params, const Communicator& comm,
                    Stream stream);

// Leaves each trained parameter with the state of its slots: what it was given, where that can be
// used in place, and one new allocation for the rest.
void allocate_state(std::string_view call, ParamTable& params, Stream stream);

}  // namespace shardstep
