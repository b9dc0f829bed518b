// The guard's decision and what it is made from, each by one block.
#include "step/norms.cuh"

namespace shardstep::cuda {
namespace {

__global__ __launch_bounds__(kThreads) void guard_kernel(DecideArgs args) {
  // As bytes, because shared memory takes no type with initialisers.
  __shared__ alignas(Decision) unsigned char decision_bytes[sizeof(Decision)];
  __shared__ alignas(NormHistory) unsigned char history_bytes[sizeof(NormHistory)];
  auto& decision = *reinterpret_cast<Decision*>(decision_bytes);
  auto& recent = *reinterpret_cast<NormHistory*>(history_bytes);
  // The one thread that decides would wait for each of these in turn.
  static_assert(NormHistory::kLength <= kThreads);
  if (args.spikes.sigmas != 0 && threadIdx.x < NormHistory::kLength) {
    recent.ring[threadIdx.x] = args.spikes.history->ring[threadIdx.x];
    if (threadIdx.x == 0) recent.entered = args.spikes.history->entered;
  }

  Magnitude total{};
  int lopsided = 0;
  for (std::int64_t i = threadIdx.x; i < args.tensor_count; i += kThreads) {
    total.merge(tally(args, i));
    lopsided |= is_lopsided(args, i);
  }
  lopsided = __syncthreads_or(lopsided);
  total = block_total(total);

  if (args.own_vote != nullptr) {
    if (threadIdx.x == 0) *args.own_vote = vote(args, total, lopsided != 0);
    return;
  }
  if (threadIdx.x == 0) decision = decide(args, total, lopsided != 0, recent);
  __syncthreads();
  for (std::int64_t i = threadIdx.x; i < args.tensor_count; i += kThreads)
    settle(args, decision, i);
}

__global__ void count_kernel(CountArgs args) {
  if (threadIdx.x == 0) count_in(args);
}

__global__ void pack_stats_kernel(PackStatsArgs args) {
  for (std::int64_t i = threadIdx.x; i < args.items(); i += kThreads) pack_stat(args, i);
}

}  // namespace

void CudaBackend::add_count(const CountArgs& args, Stream stream) {
  launch(count_kernel, 1, args, stream);
}

void CudaBackend::pack_stats(const PackStatsArgs& args, Stream stream) {
  launch(pack_stats_kernel, 1, args, stream);
}

void CudaBackend::guard(const DecideArgs& args, Stream stream) {
  launch(guard_kernel, 1, args, stream);
}

}  // namespace shardstep::cuda
