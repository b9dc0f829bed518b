// Gives each trained parameter its state.
#include <algorithm>
#include <utility>

#include "base/checks.hpp"
#include "base/host_memory.hpp"
#include "params/filling.hpp"
#include "params/param_table.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// A shard's state is padded as the shard is.
Shape shape_of(const Param& param, const StateSlot& slot) {
  if (slot.kind == StateSlot::Kind::kStep) return {};
  if (slot.kind == StateSlot::Kind::kLines) return param.lines;
  Shape shape = param.shape();
  if (param.placement == Placement::kShard) shape = {param.weight.size()};
  if (param.placement == Placement::kZero) shape = {param.interval.size()};
  if (slot.paired) shape.push_back(2);
  return shape;
}

bool usable_in_place(const TensorView& given, const StateSlot& slot, const Memory& memory,
                     Device device) {
  const std::int64_t alignment = memory.offloads() ? kHostAlignment : slot.bytes();
  return given.device == memory.home(device) && given.dtype == slot.dtype && !given.read_only &&
         is_row_major(given) && reinterpret_cast<std::intptr_t>(given.data) % alignment == 0 &&
         (!memory.offloads() || given.size() == 0 || is_offloaded(given.data, device));
}

// A slot that takes new memory.
struct Fresh {
  Param* param;
  StateSlot slot;
  std::optional<Tensor> source;

  // Even an empty one has an address of its own, since torch.save refuses two dtypes at one.
  std::int64_t bytes() const {
    return std::max<std::int64_t>(size_of(shape_of(*param, slot)) * slot.dtype.bytes(), 1);
  }
};

// Leaves the parameter with the state that can stay where it is, and lists the rest.
void sort_out(std::string_view call, Param& param, const StateRequest& request,
              std::vector<Fresh>& fresh) {
  const auto& [memory, carried_over, host_bytes_beside, stream] = request;
  const Device device = param.weight.device();
  State given = converted(call, param.name, std::exchange(param.state, {}), param.slots, stream);
  for (const StateSlot& slot : param.slots) {
    // Values for other lines than the rule now has mean nothing.
    if (carried_over && slot.kind == StateSlot::Kind::kLines && given.contains(slot.key) &&
        given.at(slot.key).shape() != param.lines) {
      given.erase(slot.key);
    }
  }
  for (const StateSlot& slot : param.slots) {
    std::optional<Tensor> source;
    if (const auto found = given.find(slot.key); found != given.end()) {
      const TensorView view = source.emplace(found->second).view();
      const std::string role = found->first + " of";
      check_memory({call, role, &param.name}, view);
      check_shape({call, role, &param.name}, view, shape_of(param, slot));
      if (!scalar_of(slot.dtype)) check_dtype({call, role, &param.name}, view.dtype, {slot.dtype});
      if (usable_in_place(view, slot, memory, device)) {
        param.state.insert(*found);
        continue;
      }
    }
    fresh.push_back({&param, slot, std::move(source)});
  }
}

// Refuses state that is used in place and shares its memory with other state, or with a weight.
void check_apart(std::string_view call, const ParamTable& params) {
  struct Occupied {
    Extent extent;
    std::string_view key;
    const std::string* name;
  };
  std::vector<Occupied> all;
  for (const Param& param : params.trained()) {
    if (param.weight.size() > 0)
      all.push_back({extent_of(param.weight.view()), "weight", &param.name});
    for (const auto& [key, tensor] : param.state) {
      if (tensor.size() > 0) all.push_back({extent_of(tensor.view()), key, &param.name});
    }
  }
  std::ranges::stable_sort(all, {}, [](const Occupied& each) { return each.extent.begin; });
  for (std::size_t i = 1; i < all.size(); ++i) {
    if (!all[i - 1].extent.overlaps(all[i].extent)) continue;
    throw ValueError(cat(call, ": ", all[i - 1].key, " of ", quote(*all[i - 1].name), " and ",
                         all[i].key, " of ", quote(*all[i].name),
                         " overlap in memory, expected separate tensors; clone one"));
  }
}

// Zeros for each. A lender gets back each tensor's memory by itself.
std::vector<Buffer> zeros_for(const std::vector<Fresh>& fresh, const Memory& memory, Device device,
                              Stream stream) {
  std::vector<Buffer> buffers;
  std::vector<std::int64_t> offsets;
  std::int64_t total = 0;
  for (const Fresh& each : fresh) {
    if (memory.borrowed()) {
      buffers.push_back(memory.zeros(device, each.bytes(), stream));
      continue;
    }
    // Large arrays start on a cache line, and small ones stay close.
    offsets.push_back(round_up(total, each.bytes() >= 4096 ? 256 : 16));
    total = offsets.back() + each.bytes();
  }
  const Buffer arena = total > 0 ? memory.zeros(device, total, stream) : nullptr;
  for (const std::int64_t at : offsets) buffers.emplace_back(arena, advance(arena.get(), at));
  backend_for(device).synchronize(stream);
  return buffers;
}

// The same, as one block of host memory.
std::vector<Buffer> offloaded_zeros_for(std::string_view call, const std::vector<Fresh>& fresh,
                                        Device device, std::int64_t beside) {
  std::vector<std::int64_t> offsets{0};
  for (const Fresh& each : fresh)
    offsets.push_back(offsets.back() + round_up(each.bytes(), kHostAlignment));
  if (fresh.empty()) return {};
  check_host_room(call, offsets.back() + beside);
  const Buffer block = allocate_offloaded(call, device, offsets.back());
  std::vector<Buffer> buffers(fresh.size());
  for (std::size_t i = 0; i < fresh.size(); ++i)
    buffers[i] = {block, advance(block.get(), offsets[i])};
  return buffers;
}

}  // namespace

void allocate_state(std::string_view call, ParamTable& params, const StateRequest& request) {
  const auto& [memory, carried_over, host_bytes_beside, stream] = request;
  const Device device = params.device();
  std::vector<Fresh> fresh;
  for (Param& param : params.trained()) {
    param.state_interval = {param.interval.start, param.interval.stop};
    if (param.placement == Placement::kWhole) param.state_interval.reset();
    sort_out(call, param, request, fresh);
  }
  check_apart(call, params);
  // Arrays that are staged lie side by side, so that neighbours are copied together.
  const auto staged = [](const Fresh& each) { return each.slot.by_element(); };
  if (memory.offloads()) std::ranges::stable_partition(fresh, staged);
  const std::vector<Buffer> buffers =
      memory.offloads() ? offloaded_zeros_for(call, fresh, device, host_bytes_beside)
                        : zeros_for(fresh, memory, device, stream);
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    const auto& [param, slot, source] = fresh[i];
    const Tensor tensor({buffers[i].get(), slot.dtype, memory.home(device), shape_of(*param, slot)},
                        buffers[i]);
    if (source) {
      tensor.copy_from(*source, stream);
    } else if (slot.starts_as_weight) {
      const Region weight =
          param->part ? param->region() : Region(param->shape(), {0, param->size()});
      copy_region({tensor, param->region()}, {param->weight, weight}, stream);
      backend_for(device).synchronize(stream);
    }
    param->state.emplace(slot.key, tensor);
  }
}

}  // namespace shardstep
