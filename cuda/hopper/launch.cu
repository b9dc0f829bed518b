#include <array>
#include <map>
#include <mutex>

#include "base/text.hpp"
#include "hopper/launch.hpp"
#include "hopper/stages.cuh"
#include "runtime/cuda_backend.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cuda::hopper {
namespace {

__device__ bool has_kernels = SHARDSTEP_HOPPER;

struct Configuration : NonCopyable {
  Configuration(int clusters, Stream stream) {
    attributes[0].id = cudaLaunchAttributeClusterDimension;
    attributes[0].val.clusterDim = {kClusterBlocks, 1, 1};
    attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[1].val.programmaticStreamSerializationAllowed = 1;
    launch = {
        kClusterBlocks * clusters, kBlockThreads, Shared::kBytes, native(stream), attributes, 2};
  }

  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t launch{};
};

}  // namespace

bool is_present(int device) {
  static std::mutex mutex;
  static auto* const known = new std::map<int, bool>;
  const std::scoped_lock lock(mutex);
  if (!known->contains(device)) {
    const DeviceScope scope(device);
    bool present = false;
    check(cudaMemcpyFromSymbol(&present, has_kernels, sizeof present), "looking for a kernel");
    (*known)[device] = present;
  }
  return known->at(device);
}

CUtensorMap map_of(const void* data, std::int64_t rows, std::int64_t cols, std::int64_t pitch,
                   std::int64_t batch) {
  static auto* const encode =
      driver().get<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto wide = [](std::int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[]{wide(cols), wide(rows), wide(batch)};
  const cuuint64_t pitches[]{wide(2 * pitch), wide(2 * pitch * rows)};
  const cuuint32_t box[]{kBox, kBox, 1};
  const cuuint32_t dense[]{1, 1, 1};
  CUtensorMap map;
  // Copies move bits and fill with zeros, so this type serves bfloat16 too.
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 3, const_cast<void*>(data), sizes, pitches, box,
             dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(cat("CUDA failed with code ", static_cast<int>(status), " while describing ", batch,
                    " matrices of ", rows, " by ", cols));
  }
  return map;
}

Launcher::Launcher(const void* kernel) : kernel_(kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Shared::kBytes),
        "asking for shared memory");
  const Configuration one(1, {});
  check(cudaOccupancyMaxActiveClusters(&clusters_, kernel, &one.launch), "counting clusters");
  clusters_ = std::max(clusters_, 1);
}

void Launcher::launch(void* job, Stream stream) const {
  const Configuration all(clusters_, stream);
  check(cudaLaunchKernelExC(&all.launch, kernel_, &job), "launching a product");
}

}  // namespace shardstep::cuda::hopper
