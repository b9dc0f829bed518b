#include "shardstep/build_info.hpp"

#include "base/backend.hpp"

namespace shardstep {

int cuda_major_version() { return cuda::major_version(); }

BuildInfo build_info() {
  BuildInfo info;
  info.version = SHARDSTEP_VERSION;
  cpu::describe(info);
  cuda::describe(info);
  return info;
}

}  // namespace shardstep
