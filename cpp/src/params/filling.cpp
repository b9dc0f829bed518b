#include "params/filling.hpp"

#include <unordered_set>

#include "base/backend.hpp"
#include "base/checks.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

std::string text_of(const Region& region) {
  if (region.is_flat())
    return cat("elements ", region.interval().start, " to ", region.interval().stop);
  return cat("the box of shape ", shape_text(region.box().size), " at ",
             shape_text(region.box().offset));
}

// A shard that has no elements may have any shape without elements.
void check_elements(const ErrorLabel& label, const Tensor& saved, const Region& region) {
  const Shape& shape = saved.shape();
  if (saved.size() == region.size() && (shape.size() == 1 || region.size() == 0)) return;
  const std::vector<Box> boxes = region.boxes();
  check_shape(label, saved.view(), boxes.size() == 1 ? boxes[0].size : Shape{region.size()});
}

// The saved tensor for each slot that has one, checked, and with one value for each element.
State sources_of(std::string_view call, const Filling& filling, Stream stream) {
  const bool with_weight = filling.weight && filling.saved.contains(kWeightKey);
  const State given =
      with_weight
          ? recast(call, filling.name, filling.saved, filling.weight->tensor.dtype(), filling.slots)
          : converted(call, filling.name, filling.saved, filling.slots, stream);
  State sources;
  if (with_weight) sources.emplace(kWeightKey, given.at(kWeightKey));
  for (const StateSlot& slot : filling.slots) {
    const auto found = given.find(slot.key);
    if (found == given.end()) continue;
    const std::string role = found->first + " of";
    const ErrorLabel label{call, role, &filling.name};
    Tensor source = found->second;
    check_memory(label, source.view());
    if (!scalar_of(slot.dtype)) check_dtype(label, source.dtype(), {slot.dtype});
    if (scalar_of(slot.dtype))
      check_dtype(label, source.dtype(), {kFloat32, kBFloat16, kFloat16, kFloat64});
    if (slot.paired) source = as_codes(label, source, stream);
    if (slot.by_element()) check_elements(label, source, filling.saved_region);
    if (slot.by_element() && !filling.saved_region.covers(filling.region)) {
      throw ValueError(cat(call, ": the state of ", quote(filling.name), " has ",
                           text_of(filling.saved_region), " of ",
                           shape_text(filling.saved_region.shape()), ", expected this rank's, ",
                           text_of(filling.region), " of ", shape_text(filling.region.shape()),
                           ": it is another rank's part, or other parameters were trained"));
    }
    sources.emplace(slot.key, source);
  }
  return sources;
}

// A copy into one tensor must not spoil the source of another.
void set_apart(std::span<Filling> fillings, Stream stream) {
  std::unordered_set<const void*> targets;
  for (const Filling& each : fillings) {
    for (const auto& [key, tensor] : each.live) targets.insert(tensor.data());
  }
  for (Filling& each : fillings) {
    for (auto& [key, source] : each.saved) {
      const bool in_place = each.live.contains(key) && each.live.at(key).data() == source.data();
      if (in_place || !targets.contains(source.data())) continue;
      const Tensor shared = std::exchange(source, Tensor::empty(source.shape(), source.dtype()));
      source.copy_from(shared, stream);
    }
  }
}

void fill(std::string_view call, const Filling& filling, Stream stream) {
  const State sources = sources_of(call, filling, stream);
  if (filling.weight && sources.contains(kWeightKey))
    copy_region(*filling.weight, {sources.at(kWeightKey), filling.saved_region}, stream);
  for (const StateSlot& slot : filling.slots) {
    const Tensor& live = filling.live.at(slot.key);
    Backend& backend = backend_for(live.device());
    if (slot.kind == StateSlot::Kind::kStep) {
      // CUDA has read pageable memory by the time that the call returns.
      const auto count = static_cast<double>(filling.count);
      check_one_element({call, "step of", &filling.name}, live.view());
      check_dtype({call, "step of", &filling.name}, live.dtype(), {slot.dtype});
      backend.transfer(live.data(), &count, sizeof count, stream);
    } else if (sources.contains(slot.key) && slot.by_element()) {
      const Tensor target = slot.paired ? as_codes({call, slot.key}, live, stream) : live;
      copy_region({target, filling.region}, {sources.at(slot.key), filling.saved_region}, stream);
    } else if (sources.contains(slot.key)) {
      live.copy_from(sources.at(slot.key), stream);
    } else if (slot.starts_as_weight && filling.weight) {
      copy_region({live, filling.region}, *filling.weight, stream);
    } else if (is_dense(live.view())) {
      backend.clear(live.data(), live.size() * live.dtype().bytes(), stream);
    } else {
      live.copy_from(Tensor::zeros(live.shape(), live.dtype()), stream);
    }
  }
  // What was converted is freed now, and may still be being read.
  for (const auto& [key, source] : sources) {
    if (!filling.saved.contains(key) || filling.saved.at(key).data() != source.data())
      backend_for(source.device()).synchronize(stream);
  }
}

}  // namespace

void copy_region(const Placed& to, const Placed& from, Stream stream) {
  const Tensor& target = to.tensor;
  const Tensor& source = from.tensor;
  if (to.region.size() == 0) return;
  if (to.region == from.region && target.size() == source.size() && is_row_major(target.view())) {
    const bool plain = target.dtype() == source.dtype() && target.device() == source.device() &&
                       is_row_major(source.view());
    if (!plain) {
      const Tensor alike({target.data(), target.dtype(), target.device(), source.shape()});
      return alike.copy_from(source, stream);
    }
    source.order_before(stream);
    if (target.data() == source.data()) return;
    return backend_for(target.device())
        .transfer(target.data(), source.data(), target.size() * target.dtype().bytes(), stream);
  }
  // Only the part that is needed is converted. `copy_overlap` works on the default stream.
  for (const Tensor* each : {&source, &target}) {
    each->order_before(stream);
    backend_for(each->device()).synchronize(stream);
  }
  if (target.dtype() == source.dtype()) return copy_overlap(target, to.region, source, from.region);
  const Tensor part = Tensor::empty({to.region.size()}, source.dtype(), source.device());
  copy_overlap(part, to.region, source, from.region);
  copy_overlap(target, to.region, part.to(target.device(), target.dtype()), to.region);
}

void check_filling(std::string_view call, const Filling& filling, Stream stream) {
  sources_of(call, filling, stream);
}

void fill_state(std::string_view call, std::span<Filling> fillings, Stream stream) {
  set_apart(fillings, stream);
  std::optional<Device> gpu;
  for (const Filling& each : fillings) {
    for (const auto& [key, tensor] : each.live) {
      if (tensor.device().is_cuda()) gpu = tensor.device();
    }
    fill(call, each, stream);
  }
  if (gpu) backend_for(*gpu).synchronize(stream);
}

}  // namespace shardstep
