#include "optimizer/grad_accumulator.hpp"

#include "base/checks.hpp"
#include "base/host_memory.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// As in this rank's lane. The last is the end.
std::vector<std::int64_t> offsets_of(const ParamTable& params) {
  std::vector<std::int64_t> offsets{0};
  for (const Param& param : params.trained()) {
    offsets.push_back(offsets.back() +
                      Lanes::room(param.interval, kFloat32.bytes()) / kFloat32.bytes());
  }
  return offsets;
}

PieceList pieces_of(const ParamTable& params, const std::vector<std::int64_t>& offsets) {
  PieceList list;
  for (std::size_t i = 0; i < params.trained().size(); ++i) {
    list.add({static_cast<std::int32_t>(i), offsets[i]}, {0, params.trained()[i].interval.size()});
  }
  list.end_batch();
  return list;
}

std::int64_t host_value(const TensorView& scalar) {
  return scalar.dtype == kInt32 ? *static_cast<const std::int32_t*>(scalar.data)
                                : *static_cast<const std::int64_t*>(scalar.data);
}

}  // namespace

GradAccumulator::GradAccumulator(const ParamTable& params, std::shared_ptr<const Zero> zero,
                                 const Memory& memory, Stream stream)
    : device_(params.device()),
      backend_(&backend_for(device_)),
      offloaded_(memory.offloads()),
      zero_(std::move(zero)),
      offsets_(offsets_of(params)),
      // One more, so that even an empty interval has an address.
      bytes_(bytes_of<float>((zero_ ? zero_->lane_elements() : offsets_.back()) + 1)),
      memory_(offloaded_ ? allocate_offloaded("accumulate", device_, bytes_)
                         : memory.allocate(device_, bytes_, stream)),
      counts_(*backend_, {0, 0}, stream),
      shown_(backend_->allocate_shared(kInt64.bytes())),
      moves_(*backend_, zero_ ? PieceList{} : pieces_of(params, offsets_), stream),
      presence_(params.trained().size()) {}

void GradAccumulator::add(const View* table, const std::vector<Presence>& given, bool first,
                          Stream stream) {
  for (std::size_t i = 0; i < given.size(); ++i)
    presence_[i] = first ? given[i] : std::max(given[i], presence_[i]);
  const Move move = first ? Move::kGather : Move::kAdd;
  if (zero_) {
    zero_->reduce(table, data(), first && !offloaded_ ? std::nullopt : std::optional(move), stream);
  } else {
    moves_.run(0, {.tensors = table, .flat = data(), .move = move}, stream);
  }
}

void GradAccumulator::add_count(const Count& count, bool first, Stream stream) {
  CountArgs args{counts_.data(), first, 0, nullptr, nullptr};
  const auto* scalar = std::get_if<TensorView>(&count);
  if (scalar == nullptr || !scalar->device.is_cuda()) {
    args.constant = scalar != nullptr ? host_value(*scalar) : std::get<std::int64_t>(count);
  } else if (scalar->dtype == kInt32) {
    args.narrow = static_cast<const std::int32_t*>(scalar->data);
  } else {
    args.wide = static_cast<const std::int64_t*>(scalar->data);
  }
  backend_->add_count(args, stream);
  backend_->transfer(counts_.data() + 1, counts_.data(), kInt64.bytes(), stream);
  if (zero_)
    zero_->comm().all_reduce({counts_.data() + 1, 1, kInt64, device_}, Reduction::kSum, stream);
  backend_->transfer(shown_.get(), total_count(), kInt64.bytes(), stream);
}

void GradAccumulator::restart(std::int64_t count, const std::vector<bool>& present, Stream stream) {
  const std::int64_t total = count < 0 ? kSpoiledCount : count;
  (offloaded_ ? cpu::backend() : *backend_).clear(data(), bytes_, stream);
  // Under ZeRO the total is the sum of the ranks' own counts, so one of them takes it all.
  counts_.write({!zero_ || zero_->comm().rank() == 0 ? total : 0, total}, stream);
  *static_cast<std::int64_t*>(shown_.get()) = total;
  for (std::size_t i = 0; i < present.size(); ++i)
    presence_[i] = present[i] ? Presence::kOwn : Presence::kAbsent;
}

void check_count(const Count& count, Device device) {
  const ErrorLabel label{"accumulate", "count"};
  const auto* scalar = std::get_if<TensorView>(&count);
  if (scalar != nullptr) {
    check_dtype(label, scalar->dtype, {kInt64, kInt32});
    check_one_element(label, *scalar);
    if (scalar->device.is_cuda()) return check_device(label, *scalar, device);
  }
  const std::int64_t value =
      scalar != nullptr ? host_value(*scalar) : std::get<std::int64_t>(count);
  if (value < 0)
    throw ValueError(cat(label, " is ", value, ", expected a number that is not negative"));
}

}  // namespace shardstep
