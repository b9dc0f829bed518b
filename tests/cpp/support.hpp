// A fixture that runs a test on each back end, through the public API alone.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "shardstep/shardstep.hpp"

namespace shardstep {

inline constexpr AdamW kPlain{.lr = 0.1, .weight_decay = 0};

inline Tensor copy_on(Device device, void* values, DType dtype, const Shape& shape) {
  const Tensor tensor = Tensor::empty(shape, dtype, device);
  tensor.copy_from(Tensor({values, dtype, Device::cpu(), shape}));
  return tensor;
}

class OnEachDevice : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (!GetParam().is_cuda() || !build_info().gpus.empty()) return;
    ASSERT_EQ(std::getenv("SHARDSTEP_REQUIRE_GPU"), nullptr) << build_info().gpu_problem;
    GTEST_SKIP() << "needs a GPU";
  }

  static Tensor make(std::vector<float> values, const Shape& shape) {
    return copy_on(GetParam(), values.data(), kFloat32, shape);
  }

  static std::vector<float> read(const Tensor& tensor) {
    std::vector<float> values(tensor.size());
    Tensor({values.data(), kFloat32, Device::cpu(), tensor.shape()}).copy_from(tensor);
    return values;
  }
};

inline Tensor ids_on(Device device, std::vector<std::int64_t> values) {
  return copy_on(device, values.data(), kInt64, {std::ssize(values)});
}

// Says who computes the GPU's products, for as long as it lives.
class ProductsBy {
 public:
  explicit ProductsBy(const char* who) {
    if (const char* before = std::getenv(kName)) before_ = before;
    setenv(kName, who, 1);
  }
  ProductsBy(const ProductsBy&) = delete;
  ProductsBy& operator=(const ProductsBy&) = delete;
  ~ProductsBy() { setenv(kName, before_.c_str(), 1); }

 private:
  static constexpr const char* kName = "SHARDSTEP_PRODUCTS";
  std::string before_;
};

inline std::string device_name(const testing::TestParamInfo<Device>& info) {
  return info.param.is_cuda() ? "cuda" : "cpu";
}

#define SHARDSTEP_ON_EACH_DEVICE(suite) \
  using suite = OnEachDevice;           \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(Device::cpu(), Device::cuda()), device_name)

}  // namespace shardstep
