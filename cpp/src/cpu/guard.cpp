#include "cpu/cpu_backend.hpp"
#include "cpu/threads.hpp"

namespace shardstep::cpu {

void CpuBackend::add_count(const CountArgs& args, Stream /*stream*/) { count_in(args); }

void CpuBackend::pack_stats(const PackStatsArgs& args, Stream /*stream*/) {
  for (std::int64_t i = 0; i < args.items(); ++i) pack_stat(args, i);
}

void CpuBackend::guard(const DecideArgs& args, Stream /*stream*/) {
  // One task, for the floating-point mode that tasks run in.
  parallel_for(1, 1, [&](std::int64_t /*task*/) {
    Magnitude total{};
    bool lopsided = false;
    for (std::int64_t i = 0; i < args.tensor_count; ++i) {
      total.merge(tally(args, i));
      lopsided = lopsided || is_lopsided(args, i);
    }
    if (args.own_vote != nullptr) {
      *args.own_vote = vote(args, total, lopsided);
      return;
    }
    const Decision decision = decide(args, total, lopsided, *args.spikes.history);
    for (std::int64_t i = 0; i < args.tensor_count; ++i) settle(args, decision, i);
  });
}

}  // namespace shardstep::cpu
