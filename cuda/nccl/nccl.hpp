// NCCL, opened on first use.
#pragma once

#include <nccl.h>

#include "base/library.hpp"

namespace shardstep::cuda {

struct Nccl {
  static const Nccl& get() {
    static const Nccl* const nccl = new Nccl;
    return *nccl;
  }

  static Library open();

  Library library = open();
  SHARDSTEP_IMPORT(nccl, AllGather);
  SHARDSTEP_IMPORT(nccl, AllReduce);
  SHARDSTEP_IMPORT(nccl, Broadcast);
  SHARDSTEP_IMPORT(nccl, CommAbort);
  SHARDSTEP_IMPORT(nccl, CommCount);
  SHARDSTEP_IMPORT(nccl, CommDestroy);
  SHARDSTEP_IMPORT(nccl, CommFinalize);
  SHARDSTEP_IMPORT(nccl, CommGetAsyncError);
  SHARDSTEP_IMPORT(nccl, CommInitRankConfig);
  SHARDSTEP_IMPORT(nccl, GetErrorString);
  SHARDSTEP_IMPORT(nccl, GetLastError);
  SHARDSTEP_IMPORT(nccl, GetUniqueId);
  SHARDSTEP_IMPORT(nccl, GetVersion);
  SHARDSTEP_IMPORT(nccl, GroupEnd);
  SHARDSTEP_IMPORT(nccl, GroupStart);
  SHARDSTEP_IMPORT(nccl, Recv);
  SHARDSTEP_IMPORT(nccl, ReduceScatter);
  SHARDSTEP_IMPORT(nccl, Send);
};

}  // namespace shardstep::cuda
