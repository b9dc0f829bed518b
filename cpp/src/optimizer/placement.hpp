// How the ranks come to agree on what they train, and on who is responsible for which interval.
#pragma once

#include "comm/handshake.hpp"
#include "params/param_table.hpp"
#include "rules/muon/matrices.hpp"
#include "sharding/partition.hpp"

namespace shardstep {

// What an engine's ranks agreed on, which its successor starts from.
struct Agreement {
  Fields structure;
  std::vector<Interval> given;  // This rank's Shards.
  Partition partition;          // For each entry. Empty without a communicator.
  bool fresh = true;  // The ranks have just talked, and will again once they have their memory.
};

ZeroTensor zero_tensor(const Shape& shape, DType dtype, const Rule& rule);

// The local checks, and the structure that the ranks are to compare.
Agreement propose(std::string_view call, const std::vector<Group>& groups, const ParamTable& params,
                  const Ranks& ranks);
bool same_layout(const Agreement& a, const Agreement& b);

struct Proposal {
  const std::vector<Group>& groups;
  const ParamTable& params;
  const GuardOptions& guard;
  const Agreement* previous;
};

// Collective. Fills in the partition, and under ZeRO broadcasts the weights.
void conclude(std::string_view call, Agreement& agreement, const Proposal& proposal,
              const Ranks& ranks, Stream stream);

}  // namespace shardstep
