// Gives each trained parameter its state.
#include <utility>

#include "base/checks.hpp"
#include "base/interval_copy.hpp"
#include "params/param_table.hpp"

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

void seed_master(const Tensor& master, const Param& param, Stream stream) {
  if (param.placement == Placement::kWhole) return master.copy_from(param.weight, stream);
  const Shape shape{param.interval.size()};
  const Tensor own = Tensor::zeros(shape, param.weight.dtype(), master.device(), stream);
  copy_interval(own, 0, param.weight, {param.offset(), param.offset() + shape[0]}, stream);
  Tensor({master.data(), kFloat32, master.device(), shape}).copy_from(own, stream);
}

bool usable_in_place(const TensorView& given, const StateSlot& slot, Device device) {
  return given.device == device && given.dtype == slot.dtype && !given.read_only &&
         is_row_major(given) && reinterpret_cast<std::intptr_t>(given.data) % slot.bytes() == 0;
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
void sort_out(std::string_view call, Param& param, Device device, Stream stream,
              std::vector<Fresh>& fresh) {
  std::vector<std::string> keys;
  keys.reserve(param.slots.size());
  for (const StateSlot& slot : param.slots) keys.emplace_back(slot.key);
  const State given = converted(call, param.name, std::exchange(param.state, {}), keys, stream);
  for (const StateSlot& slot : param.slots) {
    std::optional<Tensor> source;
    if (const auto found = given.find(slot.key); found != given.end()) {
      const TensorView view = source.emplace(found->second).view();
      const std::string role = found->first + " of";
      check_memory({call, role, &param.name}, view);
      check_shape({call, role, &param.name}, view, shape_of(param, slot));
      if (!scalar_of(slot.dtype)) check_dtype({call, role, &param.name}, view.dtype, {slot.dtype});
      if (usable_in_place(view, slot, device)) {
        param.state.insert(*found);
        continue;
      }
    }
    fresh.push_back({&param, slot, std::move(source)});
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

}  // namespace

void allocate_state(std::string_view call, ParamTable& params, const Memory& memory,
                    Stream stream) {
  const Device device = params.device();
  std::vector<Fresh> fresh;
  for (Param& param : params.trained()) {
    param.state_interval = {param.interval.start, param.interval.stop};
    if (param.placement == Placement::kWhole) param.state_interval.reset();
    sort_out(call, param, device, stream, fresh);
  }
  const std::vector<Buffer> buffers = zeros_for(fresh, memory, device, stream);
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    const auto& [param, slot, source] = fresh[i];
    const Tensor tensor({buffers[i].get(), slot.dtype, device, shape_of(*param, slot)}, buffers[i]);
    if (source) {
      tensor.copy_from(*source, stream);
    } else if (slot.kind == StateSlot::Kind::kMaster && slot.dtype == kFloat32) {
      seed_master(tensor, *param, stream);
    }
    param->state.emplace(slot.key, tensor);
  }
}

}  // namespace shardstep
