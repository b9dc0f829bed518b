#include "base/vectorised.hpp"
#include "cpu/cpu_backend.hpp"
#include "cpu/threads.hpp"

namespace shardstep::cpu {
namespace {

SHARDSTEP_VECTORISED void digest_part(const DigestArgs& args, std::int64_t part) {
  args.parts[part] = args.sum(part, 0, 1);
}

}  // namespace

void CpuBackend::digest(const DigestArgs& args, Stream /*stream*/) {
  parallel_for(args.part_count(), 1, [&](std::int64_t part) { digest_part(args, part); });
}

}  // namespace shardstep::cpu
