// What the host needs to launch a kernel that is built on the main loop.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "shardstep/device.hpp"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SHARDSTEP_HOPPER true
#else
#define SHARDSTEP_HOPPER false
#endif

namespace shardstep::cuda::hopper {

// Whether the code that this device has loaded is sm_90a's. The first call for it waits.
bool is_present(int device);

// Describes a batch of row-major matrices of 16-bit elements to the copy engine.
CUtensorMap map_of(const void* data, std::int64_t rows, std::int64_t cols, std::int64_t pitch,
                   std::int64_t batch);

// A kernel that stays on every multiprocessor until its tiles are done. Its device must be current.
class Launcher {
 public:
  explicit Launcher(const void* kernel);

  int clusters() const { return clusters_; }
  // `job` is the kernel's one argument.
  void launch(void* job, Stream stream) const;

 private:
  const void* kernel_;
  int clusters_ = 1;
};

}  // namespace shardstep::cuda::hopper
