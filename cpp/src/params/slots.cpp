#include "params/slots.hpp"

#include <algorithm>
#include <bit>

#include "base/checks.hpp"
#include "base/layout.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

static_assert(std::endian::native == std::endian::little, "a code's lower byte is stored first");
constexpr DType kUInt16{1, 16};

Tensor viewed(const Tensor& tensor, DType dtype, const Shape& shape) {
  return Tensor({tensor.data(), dtype, tensor.device(), shape}, std::make_shared<Tensor>(tensor));
}

class Converter {
 public:
  Converter(std::string_view call, const std::string& name, State& state, Stream stream)
      : call_(call), name_(&name), state_(&state), stream_(stream) {}

  void pack() const {
    const Tensor means = on_host(kMeanSlot);
    const Tensor squares = on_host(kSquareSlot);
    check_shape({call_, "exp_avg_sq of", name_}, squares.view(), means.shape());
    const Tensor codes = Tensor::empty(means.shape(), kUInt16);
    for (std::int64_t i = 0, size = codes.size(); i < size; ++i) {
      const Moments moments{at<float>(means, i), at<float>(squares, i), 0, 2};
      check_packable(moments);
      at<std::uint16_t>(codes, i) = PackedMoments::code_of(moments, kHalfway, kHalfway);
    }
    state_->emplace(kPackedSlot.key, as_pairs(codes));
  }

  void unpack() const {
    const ErrorLabel label{call_, "packed_moments of", name_};
    const Tensor codes = as_codes(label, on_host(kPackedSlot), stream_);
    const Tensor means = Tensor::empty(codes.shape(), kFloat32);
    const Tensor squares = Tensor::empty(codes.shape(), kFloat32);
    for (std::int64_t i = 0, size = codes.size(); i < size; ++i) {
      const std::uint16_t code = at<std::uint16_t>(codes, i);
      const Moments moments = code == 0 ? Moments{} : PackedMoments::decode(code);
      at<float>(means, i) = moments.first;
      at<float>(squares, i) = moments.second;
    }
    state_->insert({{kMeanSlot.key, means}, {kSquareSlot.key, squares}});
  }

  // The weight stays as it is, so a remainder that would round past its range is cut short.
  void shorten_remainder() const {
    map<std::int16_t, std::int8_t>(kRemainderSlot, kRemainder8Slot,
                                   [](int wide) { return std::min((wide + 128) >> 8, 127); });
  }

  void lengthen_remainder() const {
    map<std::int8_t, std::int16_t>(kRemainder8Slot, kRemainderSlot,
                                   [](int narrow) { return narrow * 256; });
  }

  void count_as_float() const {
    Tensor& count = state_->at(kStepSlot.key);
    check_one_element({call_, "step of", name_}, count.view());
    const Tensor whole = count.to(Device::cpu(), kInt64, stream_);
    count = Tensor::empty(whole.shape(), kStepSlot.dtype);
    at<double>(count, 0) = static_cast<double>(at<std::int64_t>(whole, 0));
  }

 private:
  template <class T>
  static T& at(const Tensor& tensor, std::int64_t index) {
    return static_cast<T*>(tensor.data())[index];
  }

  Tensor on_host(const StateSlot& slot) const {
    const Tensor& given = state_->at(slot.key);
    const std::string role = cat(slot.key, " of");
    check_memory({call_, role, name_}, given.view());
    if (slot.dtype != kFloat32) check_dtype({call_, role, name_}, given.dtype(), {slot.dtype});
    Tensor copy = Tensor::empty(given.shape(), slot.dtype);
    // A GPU would first make a converted copy of its own.
    copy.copy_from(given.to(Device::cpu(), given.dtype(), stream_), stream_);
    return copy;
  }

  template <class From, class To>
  void map(const StateSlot& from, const StateSlot& to, auto function) const {
    const Tensor given = on_host(from);
    const Tensor result = Tensor::empty(given.shape(), to.dtype);
    for (std::int64_t i = 0, size = given.size(); i < size; ++i)
      at<To>(result, i) = static_cast<To>(function(at<From>(given, i)));
    state_->emplace(to.key, result);
  }

  void check_packable(const Moments& moments) const {
    const auto [mean, square, unused, kept] = moments;
    const float root = std::sqrt(std::max(square, PackedMoments::kLeastSquare));
    if (square >= 0 && square <= PackedMoments::kLargestSquare &&
        std::abs(mean) <= root * PackedMoments::kLargestRatio) {
      return;
    }
    throw ValueError(cat(call_, ": ", quote(*name_), " has exp_avg ", mean, " with exp_avg_sq ",
                         square,
                         R"(, which moments="packed" cannot hold; use moments="bfloat16")"));
  }

  std::string_view call_;
  const std::string* name_;
  State* state_;
  Stream stream_;
};

}  // namespace

std::vector<StateSlot> slots_in(StateFormat format, std::span<const StateSlot> own) {
  const bool counts = std::ranges::count(own, StateSlot::Kind::kStep, &StateSlot::kind) > 0;
  std::vector<StateSlot> slots;
  if (counts || format.stochastic()) slots.push_back(kStepSlot);
  if (format.moments == MomentFormat::kPacked) slots.push_back(kPackedSlot);
  for (StateSlot slot : own) {
    if (slot.kind == StateSlot::Kind::kStep) continue;
    if (slot.narrows() && format.moments == MomentFormat::kPacked) continue;
    if (slot.narrows() && format.moments == MomentFormat::kBFloat16) slot.dtype = kBFloat16;
    slots.push_back(slot);
  }
  if (format.weight == Scalar::kFloat16) slots.push_back(kMasterSlot);
  if (format.weight == Scalar::kBFloat16 && format.master_bits > 16)
    slots.push_back(format.master_bits == 32 ? kRemainderSlot : kRemainder8Slot);
  return slots;
}

Tensor as_codes(const ErrorLabel& label, const Tensor& pairs, Stream stream) {
  check_dtype(label, pairs.dtype(), {kPackedSlot.dtype});
  const Shape& shape = pairs.shape();
  if (shape.empty() || shape.back() != 2)
    throw ValueError(cat(label, " has shape ", shape_text(shape), ", expected a last axis of 2"));
  Tensor dense = pairs;
  if (!is_row_major(pairs.view()) || reinterpret_cast<std::uintptr_t>(pairs.data()) % 2 != 0) {
    dense = Tensor::empty(shape, pairs.dtype(), pairs.device());
    dense.copy_from(pairs, stream);
  }
  dense.order_before(stream);
  return viewed(dense, kUInt16, {shape.begin(), shape.end() - 1});
}

Tensor as_pairs(const Tensor& codes) {
  Shape shape = codes.shape();
  shape.push_back(2);
  return viewed(codes, kPackedSlot.dtype, shape);
}

State converted(std::string_view call, const std::string& name, State given,
                std::span<const StateSlot> wanted, Stream stream) {
  const auto has = [&](const StateSlot& slot) { return given.contains(slot.key); };
  const auto lacks = [&](const StateSlot& slot) {
    const auto same = [&](const StateSlot& each) { return std::string_view(each.key) == slot.key; };
    return !has(slot) && std::ranges::any_of(wanted, same);
  };
  const Converter converter(call, name, given, stream);
  if (has(kStepSlot) && given.at(kStepSlot.key).dtype() == kInt64) converter.count_as_float();
  if (lacks(kPackedSlot) && has(kMeanSlot) && has(kSquareSlot)) converter.pack();
  if (lacks(kMeanSlot) && has(kPackedSlot)) converter.unpack();
  if (lacks(kRemainder8Slot) && has(kRemainderSlot)) converter.shorten_remainder();
  if (lacks(kRemainderSlot) && has(kRemainder8Slot)) converter.lengthen_remainder();
  return given;
}

}  // namespace shardstep
