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
  if (param.placement == Placement::kWhole) return param.shape();
  return {param.placement == Placement::kShard ? param.weight.size() : param.interval.size()};
}

void seed_master(const Tensor& master, const Param& param, Stream stream) {
  if (param.placement == Placement::kWhole) return master.copy_from(param.weight, stream);
  const Shape shape{param.interval.size()};
  const Tensor own = Tensor::zeros(shape, param.weight.dtype(), master.device(), stream);
  copy_interval(own, 0, param.weight, {param.offset(), param.offset() + shape[0]}, stream);
  Tensor({master.data(), kFloat32, master.device(), shape}).copy_from(own, stream);
}

// A slot that takes new memory.
struct Fresh {
  Param* param;
  StateSlot slot;
  std::int64_t offset;
  std::optional<Tensor> source;
};

}  // namespace

void allocate_state(std::string_view call, ParamTable& params, Stream stream) {
  const Device device = params.device();
  std::vector<Fresh> fresh;
  std::int64_t total = 0;
  for (Param& param : params.trained()) {
    const State given = std::exchange(param.state, {});
    param.state_interval = {param.interval.start, param.interval.stop};
    if (param.placement == Placement::kWhole) param.state_interval.reset();
    for (const StateSlot& slot : param.slots) {
      const Shape shape = shape_of(param, slot);
      std::optional<Tensor> source;
      if (const auto found = given.find(slot.key); found != given.end()) {
        const TensorView view = source.emplace(found->second).view();
        const std::string role = found->first + " of";
        check_memory({call, role, &param.name}, view);
        check_shape({call, role, &param.name}, view, shape);
        if (view.device == device && view.dtype == slot.dtype && !view.read_only &&
            is_row_major(view)) {
          param.state.insert(*found);
          continue;
        }
      }
      const std::int64_t bytes = TensorView{.shape = shape}.size() * slot.dtype.bytes();
      // Large arrays start on a cache line, and small ones stay close. Even an empty one has an
      // address of its own, since torch.save refuses two dtypes at one.
      total = round_up(total, bytes >= 4096 ? 256 : 16);
      fresh.push_back({&param, slot, total, std::move(source)});
      total += std::max<std::int64_t>(bytes, 1);
    }
  }
  const Tensor arena = Tensor::zeros({round_up(total, 2) / 2}, kInt16, device, stream);
  const auto owner = std::make_shared<Tensor>(arena);
  for (const auto& [param, slot, offset, source] : fresh) {
    const Tensor tensor({advance(arena.data(), offset), slot.dtype, device, shape_of(*param, slot)},
                        owner);
    if (source) {
      tensor.copy_from(*source, stream);
    } else if (slot.kind == StateSlot::Kind::kMaster && slot.dtype == kFloat32) {
      seed_master(tensor, *param, stream);
    }
    param->state.emplace(slot.key, tensor);
  }
}

}  // namespace shardstep
