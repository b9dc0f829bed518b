#include "optimizer/state.hpp"

#include "base/backend.hpp"
#include "base/checks.hpp"
#include "base/interval_copy.hpp"

namespace shardstep {
namespace {

constexpr const char* kStep = "step";
constexpr const char* kFirstMoment = "exp_avg";
constexpr const char* kSecondMoment = "exp_avg_sq";
constexpr const char* kMaxSecondMoment = "max_exp_avg_sq";
constexpr const char* kMomentum = "momentum_buffer";
constexpr const char* kRemainder = "master_remainder";
constexpr const char* kMaster = "master";

struct Need {
  std::string key;
  DType dtype;
  Shape shape;
};

std::vector<Need> needs_of(const Shape& shape, DType dtype, const Rule& rule) {
  std::vector<Need> needs;
  if (const auto* adamw = std::get_if<AdamW>(&rule)) {
    needs = {
        {kStep, kInt64, {}}, {kFirstMoment, kFloat32, shape}, {kSecondMoment, kFloat32, shape}};
    if (adamw->amsgrad) needs.push_back({kMaxSecondMoment, kFloat32, shape});
  } else {
    needs = {{kMomentum, kFloat32, shape}};
  }
  if (dtype == kBFloat16) needs.push_back({kRemainder, kInt16, shape});
  if (dtype == kFloat16) needs.push_back({kMaster, kFloat32, shape});
  return needs;
}

// A shard's state is padded as the shard is.
Shape state_shape(const Entry& entry) {
  if (entry.placement == Placement::kWhole) return entry.shape;
  return {entry.placement == Placement::kShard ? entry.weight.size() : entry.interval.size()};
}

void seed_master(const Tensor& master, const Entry& entry, Stream stream) {
  if (entry.placement == Placement::kWhole) return master.copy_from(entry.weight, stream);
  const Shape shape{entry.interval.size()};
  const Tensor own = Tensor::zeros(shape, entry.weight.dtype(), master.device(), stream);
  copy_interval(own, 0, entry.weight, {entry.offset(), entry.offset() + shape[0]}, stream);
  Tensor({master.data(), kFloat32, master.device(), shape}).copy_from(own, stream);
}

// A need that takes new memory.
struct Order {
  std::size_t entry;
  Need need;
  std::int64_t offset;
  const Tensor* source;  // Null for a fresh start.
};

bool usable_in_place(const Tensor& given, const Need& need, Device device) {
  return given.device() == device && given.dtype() == need.dtype && !given.read_only() &&
         is_row_major(given.view());
}

}  // namespace

std::vector<State> make_states(std::string_view call, const std::vector<Group>& groups,
                               const ParamTable& params, Stream stream) {
  std::vector<const State*> supplied;
  for (const Group& group : groups) {
    for (const Parameter& parameter : group.parameters) supplied.push_back(&parameter.state);
  }

  std::vector<State> states(params.entries().size());
  std::vector<Order> orders;
  std::int64_t total = 0;
  for (std::size_t index = 0; index < states.size(); ++index) {
    const Entry& entry = params.entries()[index];
    const State& given = *supplied[entry.listing];
    for (Need& need :
         needs_of(state_shape(entry), entry.weight.dtype(), groups[entry.group].rule)) {
      const Tensor* source = nullptr;
      if (const auto found = given.find(need.key); found != given.end()) {
        source = &found->second;
        const std::string role = need.key + " of";
        check_memory({call, role, &entry.name}, source->view());
        check_shape({call, role, &entry.name}, source->view(), need.shape);
        if (usable_in_place(*source, need, params.device())) {
          states[index].emplace(need.key, *source);
          continue;
        }
      }
      const std::int64_t bytes = TensorView{.shape = need.shape}.size() * need.dtype.bytes();
      // Large arrays start on a cache line, and small ones stay close.
      total = round_up(total, bytes >= 4096 ? 256 : 16);
      orders.push_back({index, std::move(need), total, source});
      total += bytes;
    }
  }

  const Tensor arena = Tensor::zeros({round_up(total, 2) / 2}, kInt16, params.device(), stream);
  const auto owner = std::make_shared<Tensor>(arena);
  for (const auto& [entry, need, offset, source] : orders) {
    const Tensor tensor({advance(arena.data(), offset), need.dtype, params.device(), need.shape},
                        owner);
    if (source != nullptr) tensor.copy_from(*source, stream);
    if (source == nullptr && need.key == kMaster)
      seed_master(tensor, params.entries()[entry], stream);
    states[entry].emplace(need.key, tensor);
  }
  return states;
}

std::int64_t state_bytes_per_element(DType dtype, const Rule& rule) {
  std::int64_t bytes = 0;
  for (const Need& need : needs_of({1}, dtype, rule))
    bytes += need.shape.empty() ? 0 : need.dtype.bytes();
  return bytes;
}

TensorRow row_for(const Entry& entry, const State& state) {
  const auto find = [&](const char* key, const char* other = "") -> void* {
    auto found = state.find(key);
    if (found == state.end()) found = state.find(other);
    return found == state.end() ? nullptr : found->second.data();
  };
  return {
      .extra = find(kRemainder, kMaster),
      .first_moment = static_cast<float*>(find(kFirstMoment, kMomentum)),
      .second_moment = static_cast<float*>(find(kSecondMoment)),
      .max_second_moment = static_cast<float*>(find(kMaxSecondMoment)),
      .step = static_cast<std::int64_t*>(find(kStep)),
      .group = static_cast<std::int32_t>(entry.group),
  };
}

}  // namespace shardstep
