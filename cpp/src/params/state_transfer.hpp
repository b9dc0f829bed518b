// ZeRO's intervals depend on what is trained now and on nothing earlier, so that a restarted job
// has the same ones. When that changes, state moves to its new ranks.
#pragma once

#include "params/param_table.hpp"
#include "sharding/partition.hpp"

namespace shardstep {

// Collective. Leaves each parameter's supplied state covering this rank's interval exactly.
void transfer_state(std::string_view call, std::vector<Group>& groups, const ParamTable& params,
                    const Communicator& comm, const Partition& partition, Stream stream);

}  // namespace shardstep
