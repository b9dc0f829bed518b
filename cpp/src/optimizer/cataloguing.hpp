// Makes the catalog: from one rank's parameters, or from what every rank says that it holds.
#pragma once

#include "comm/handshake.hpp"
#include "params/catalog.hpp"

namespace shardstep {

// Without other ranks, or under ZeRO, where all have the same parameters.
Catalog own_catalog(const ParamTable& params);

// Collective. Throws on all ranks unless those that share a name agree on it, and tile it.
Catalog gather_catalog(std::string_view call, const ParamTable& params, const Handshake& handshake,
                       int rank);

}  // namespace shardstep
