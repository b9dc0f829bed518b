#include "shardstep/dtype.hpp"

#include <utility>

#include "base/text.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

constexpr auto kNames = std::to_array<std::pair<std::string_view, DType>>({
    {"float32", kFloat32},
    {"bfloat16", kBFloat16},
    {"float16", kFloat16},
    {"float64", kFloat64},
    {"int8", {0, 8}},
    {"int16", kInt16},
    {"int32", {0, 32}},
    {"int64", kInt64},
    {"uint8", {1, 8}},
    {"uint16", {1, 16}},
    {"uint32", {1, 32}},
    {"uint64", {1, 64}},
    {"bool", {6, 8}},
    {"complex64", {5, 64}},
    {"complex128", {5, 128}},
    {"float8_e4m3fn", {10, 8}},
    {"float8_e5m2", {12, 8}},
});

}  // namespace

std::string to_string(DType dtype) {
  for (const auto& [name, known] : kNames) {
    if (known == dtype) return std::string(name);
  }
  return cat("dlpack(code=", int{dtype.code}, ", bits=", int{dtype.bits}, ", lanes=", dtype.lanes,
             ")");
}

DType parse_dtype(std::string_view name) {
  std::string choices;
  for (const auto& [known, dtype] : kNames) {
    if (known == name) return dtype;
    choices += cat(choices.empty() ? "" : ", ", known);
  }
  throw ValueError(cat("dtype is ", quote(name), ", expected one of ", choices));
}

}  // namespace shardstep
