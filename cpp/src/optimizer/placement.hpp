// How the ranks come to agree on what they train, and on who is responsible for which interval.
#pragma once

#include "params/param_table.hpp"
#include "rules/registry.hpp"

namespace shardstep {

ZeroTensor zero_tensor(const Shape& shape, DType dtype, const Rule& rule);

// The local checks, and the structure that the ranks are to compare.
Fields structure_of(std::string_view call, const ParamTable& params, const Ranks& ranks);
// What else they compare: the options that may change from step to step.
void describe_options(Fields& fields, const ParamTable& params, const GuardOptions& guard);

// Collective. Every rank's shards, which must tile their tensors.
Partition gather_shards(std::string_view call, const ParamTable& params,
                        const Handshake& handshake);
// Collective. Chooses the intervals, and broadcasts the weights.
Partition start_zero(const ParamTable& params, bool frozen_too, const Communicator& comm,
                     Stream stream);

}  // namespace shardstep
