#include "base/checks.hpp"

#include <algorithm>
#include <limits>

#include "shardstep/error.hpp"

namespace shardstep {
namespace {

constexpr double kFloatMax = std::numeric_limits<float>::max();

}  // namespace

void check_memory(const ErrorLabel& label, const TensorView& tensor) {
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    throw ValueError(cat(label, " has shape ", shape_text(tensor.shape), " but strides ",
                         shape_text(tensor.strides)));
  }
  std::int64_t bytes = tensor.dtype.bytes();
  for (const std::int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      throw ValueError(cat(label, " has shape ", shape_text(tensor.shape),
                           ", expected sizes that are not negative and under 2^63 bytes in all"));
    }
  }
  if (tensor.size() == 0) return;
  if (tensor.data == nullptr) {
    throw ValueError(
        cat(label,
            " has elements but no memory of its own, like a DTensor, a fake tensor, "
            "a wrapper of other tensors or one whose storage was freed; expected a plain tensor"));
  }
  const bool floating = tensor.dtype.code == kFloat32.code || tensor.dtype == kBFloat16;
  if (floating && is_misaligned(tensor)) {
    throw ValueError(cat(label, " is not aligned to its ", tensor.dtype.bytes(),
                         "-byte elements, as in a memory-mapped file; make a copy of it"));
  }
}

void check_dtype(const ErrorLabel& label, DType dtype, std::initializer_list<DType> expected) {
  if (std::ranges::find(expected, dtype) != expected.end()) return;
  std::string names;
  for (const DType& each : expected)
    names += (names.empty() ? "" : &each + 1 == expected.end() ? " or " : ", ") + to_string(each);
  throw TypeError(cat(label, " has dtype ", to_string(dtype), ", expected ", names));
}

void check_whole_bytes(const ErrorLabel& label, DType dtype) {
  if (dtype.bits * dtype.lanes % 8 == 0) return;
  throw TypeError(
      cat(label, " has dtype ", to_string(dtype), ", expected elements of whole bytes"));
}

void check_one_element(const ErrorLabel& label, const TensorView& tensor) {
  check_memory(label, tensor);
  if (tensor.size() != 1)
    throw ValueError(cat(label, " has shape ", shape_text(tensor.shape), ", expected one element"));
}

void check_operand(const ErrorLabel& label, const TensorView& tensor) {
  check_dtype(label, tensor.dtype, {kFloat32, kBFloat16, kFloat16});
  check_memory(label, tensor);
  // A broadcast view can claim any size, and its list of chunks would take all memory.
  if (tensor.size() > std::int64_t{1} << 38)
    throw ValueError(cat(label, " has ", tensor.size(), " elements, expected at most 2^38"));
}

std::int64_t checked_size(const ErrorLabel& label, std::span<const std::int64_t> shape) {
  float somewhere = 0;
  const TensorView tensor{.data = &somewhere, .shape = shape};
  check_operand(label, tensor);
  return tensor.size();
}

void check_shape(const ErrorLabel& label, const TensorView& tensor,
                 std::span<const std::int64_t> expected) {
  if (!std::ranges::equal(tensor.shape, expected)) {
    throw ValueError(
        cat(label, " has shape ", shape_text(tensor.shape), ", expected ", shape_text(expected)));
  }
}

void check_device(const ErrorLabel& label, const TensorView& tensor, Device expected) {
  if (tensor.device != expected) {
    throw ValueError(cat(label, " is on device ", to_string(tensor.device), ", expected ",
                         to_string(expected), " like the other tensors"));
  }
}

std::ostream& operator<<(std::ostream& out, const Scope& scope) {
  out << scope.call << ": ";
  if (scope.group >= 0) out << "group " << scope.group << ": ";
  return out;
}

void check_amount(const Scope& scope, std::string_view option, double value) {
  if (value >= 0 && value <= kFloatMax) return;
  throw ValueError(cat(scope, option, " is ", value,
                       ", expected a number that is not negative and is finite in float32"));
}

void check_fraction(const Scope& scope, std::string_view option, double value) {
  if (value >= 0 && value < 1) return;
  throw ValueError(cat(scope, option, " is ", value, ", expected a number in [0, 1)"));
}

std::optional<double> fixed_scale(const GuardOptions& guard) {
  return guard.dynamic_scale ? std::nullopt : std::optional(guard.loss_scale);
}

std::string scale_text(std::optional<double> fixed) { return fixed ? cat(*fixed) : "'dynamic'"; }

float check_loss_scale(std::string_view call, double loss_scale) {
  if (loss_scale > 0 && loss_scale <= kFloatMax && 1 / loss_scale <= kFloatMax) {
    return static_cast<float>(1 / loss_scale);
  }
  throw ValueError(
      cat(call, ": loss_scale is ", loss_scale,
          ", expected a positive number that, like its reciprocal, is finite in float32"));
}

}  // namespace shardstep
