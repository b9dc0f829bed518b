#include "offload/gradient_homes.hpp"

#include "base/host_memory.hpp"

namespace shardstep {
namespace {

std::int64_t bytes_of_weight(const Param& param) {
  return param.weight.size() * param.weight.dtype().bytes();
}

std::int64_t room_for(const Param& param) {
  return round_up(bytes_of_weight(param), kHostAlignment);
}

}  // namespace

std::int64_t GradientHomes::bytes_for(const ParamTable& params) {
  std::int64_t bytes = 0;
  for (const Param& param : params.trained()) bytes += room_for(param);
  return bytes;
}

// One block in the order of the rows, so that a step copies neighbours together.
void GradientHomes::reserve(const ParamTable& params) {
  std::vector<const Param*> lacking;
  std::int64_t bytes = 0;
  for (const Param& param : params.trained()) {
    if (!homes_.contains(param.name)) bytes += room_for(*lacking.emplace_back(&param));
  }
  const Buffer block = allocate_offloaded("backward", params.device(), bytes);
  for (void* next = block.get(); const Param* param : lacking) {
    // A count of holders of its own tells when the program has let go of it.
    homes_[param->name] = {{Buffer(next, [block](void*) {}), bytes_of_weight(*param)}};
    next = advance(next, room_for(*param));
  }
}

Buffer GradientHomes::take(const ParamTable& params, const Param& param, std::int64_t bytes) {
  if (!homes_.contains(param.name)) reserve(params);
  std::vector<Home>& own = homes_.at(param.name);
  for (const Home& home : own) {
    if (home.bytes == bytes && home.memory.use_count() == 1) return home.memory;
  }
  return own.emplace_back(allocate_offloaded("backward", params.device(), bytes), bytes).memory;
}

}  // namespace shardstep
