// Between float32 masters, and 16-bit weights with their extra state, in host memory.
#include <cstring>

#include "base/checks.hpp"
#include "kernels/state_format.hpp"
#include "shardstep/checkpoint.hpp"
#include "shardstep/error.hpp"

namespace shardstep::detail {
namespace {

template <class T>
T element_of(std::span<const std::byte> bytes, std::size_t index) {
  T value{};
  if (!bytes.empty()) std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
  return value;
}

template <class T>
void set_element(std::span<std::byte> bytes, std::size_t index, T value) {
  if (!bytes.empty()) std::memcpy(&bytes[index * sizeof value], &value, sizeof value);
}

// Calls `body(format, index)` for each element. The extras' size tells the format.
template <class Body>
void each_master(DType dtype, std::size_t weights, std::size_t extras, std::size_t masters,
                 Body body) {
  check_dtype({"masters", "the weight"}, dtype, {kBFloat16, kFloat16});
  const std::size_t count = masters / sizeof(float);
  const std::size_t bits = 16 + 16 * extras / std::max<std::size_t>(weights, 1);
  dispatch_master(
      {dtype == kFloat16 ? Scalar::kFloat16 : Scalar::kBFloat16, static_cast<std::uint8_t>(bits)},
      [&]<class Format>(Format format) {
        const std::size_t width = Format::kHasExtra ? sizeof(typename Format::Extra) : 0;
        if (weights != count * sizeof(typename Format::Weight) || extras != count * width)
          throw ValueError("expected as many weights and extras as masters");
        for (std::size_t i = 0; i < count; ++i) body(format, i);
      });
}

}  // namespace

void join_masters(DType dtype, std::span<const std::byte> weights,
                  std::span<const std::byte> extras, std::span<std::byte> masters) {
  each_master(dtype, weights.size(), extras.size(), masters.size(),
              [&]<class Format>(Format, std::size_t i) {
                const auto weight = element_of<typename Format::Weight>(weights, i);
                auto extra = element_of<typename Format::Extra>(extras, i);
                // A bfloat16 weight that was set to zero keeps its old remainder, which would be a
                // subnormal.
                if (std::is_same_v<typename Format::Weight, BFloat16> && widen(weight) == 0)
                  extra = 0;
                set_element(masters, i, Format::join(weight, extra));
              });
}

void split_masters(DType dtype, std::span<std::byte> weights, std::span<std::byte> extras,
                   std::span<const std::byte> masters) {
  each_master(dtype, weights.size(), extras.size(), masters.size(),
              [&]<class Format>(Format, std::size_t i) {
                typename Format::Weight weight{};
                typename Format::Extra extra{};
                Format::split(element_of<float>(masters, i), weight, extra, {kHalfway});
                set_element(weights, i, weight);
                set_element(extras, i, extra);
              });
}

}  // namespace shardstep::detail
