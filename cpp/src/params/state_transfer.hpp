// ZeRO's intervals depend on what is trained now and on nothing earlier, so that a restarted job
// has the same ones. When that changes, state moves to its new ranks.
#pragma once

#include "params/param_table.hpp"

namespace shardstep {

// Collective. Leaves each parameter's supplied state covering this rank's interval exactly.
void transfer_state(std::string_view call, ParamTable& params, const Communicator& comm,
                    Stream stream);

}  // namespace shardstep
