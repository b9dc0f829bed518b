// Checks that several calls share. Each throws a ValueError or TypeError that starts with its
// label.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/text.hpp"
#include "shardstep/guard.hpp"
#include "shardstep/tensor.hpp"

namespace shardstep {

inline bool is_misaligned(const TensorView& tensor) {
  const auto mask = static_cast<std::uintptr_t>(std::max(tensor.dtype.bits / 8, 1) - 1);
  return (reinterpret_cast<std::uintptr_t>(tensor.data) & mask) != 0;
}

// Sizes are not negative, bytes can be counted, and elements have aligned memory.
void check_memory(const ErrorLabel& label, const TensorView& tensor);
void check_dtype(const ErrorLabel& label, DType dtype, std::initializer_list<DType> expected);
void check_whole_bytes(const ErrorLabel& label, DType dtype);
void check_one_element(const ErrorLabel& label, const TensorView& tensor);
// The elements of a logical tensor of that shape, which are within the limit.
std::int64_t checked_size(const ErrorLabel& label, std::span<const std::int64_t> shape);
// check_memory, and a dtype that the kernels compute with.
void check_operand(const ErrorLabel& label, const TensorView& tensor);
void check_shape(const ErrorLabel& label, const TensorView& tensor,
                 std::span<const std::int64_t> expected);
void check_device(const ErrorLabel& label, const TensorView& tensor, Device expected);

// What an option belongs to, such as `step: group 2`.
struct Scope {
  std::string_view call;
  std::int64_t group = -1;
};

std::ostream& operator<<(std::ostream& out, const Scope& scope);

// Not negative, and finite in float32.
void check_amount(const Scope& scope, std::string_view option, double value);
// In [0, 1).
void check_fraction(const Scope& scope, std::string_view option, double value);
// The loss scale, unless it is dynamic, and either as an error shows it.
std::optional<double> fixed_scale(const GuardOptions& guard);
std::string scale_text(std::optional<double> fixed);
// Returns the float32 reciprocal, which gradients are multiplied by.
float check_loss_scale(std::string_view call, double loss_scale);

}  // namespace shardstep
