// Errors of drivers and cards that tests do not have.
#include <gtest/gtest.h>

#include "runtime/cuda_backend.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cuda {
namespace {

std::string message_for(cudaError_t status) {
  try {
    check(status, "launching a kernel");
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(CudaErrors, CodeThatTheCardCannotRunIsMetWithARemedy) {
  const std::string no_code = message_for(cudaErrorNoKernelImageForDevice);
  const std::string old_driver = message_for(cudaErrorUnsupportedPtxVersion);
  EXPECT_TRUE(no_code.ends_with("with SHARDSTEP_CUDA_ARCHITECTURES=native")) << no_code;
  EXPECT_NE(old_driver.find("=native, or update the driver to one for CUDA 1"), std::string::npos);
}

}  // namespace
}  // namespace shardstep::cuda
