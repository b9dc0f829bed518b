// The kernel, which stays on every multiprocessor until its tiles are done, and its launcher.
#include <map>
#include <mutex>
#include <tuple>

#include "base/library.hpp"
#include "base/table.hpp"
#include "base/text.hpp"
#include "hopper/main_loop.cuh"
#include "hopper/product.hpp"
#include "hopper/schedule.hpp"
#include "runtime/cuda_backend.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cuda::hopper {
namespace {

constexpr int kBlockThreads = 128 * (kConsumers + 1);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SHARDSTEP_HOPPER true
#else
#define SHARDSTEP_HOPPER false
#endif

// Says whether the code that a device has loaded is sm_90a's.
__device__ bool has_kernel = SHARDSTEP_HOPPER;

template <bool kAcrossA, bool kAcrossB>
__global__ __launch_bounds__(kBlockThreads,
                             1) void product_kernel(const __grid_constant__ Job job) {
#if SHARDSTEP_HOPPER
  extern __shared__ char memory[];
  const auto start = static_cast<Address>(__cvta_generic_to_shared(memory));
  const Shared shared{(start + Shared::kAlignment - 1) / Shared::kAlignment * Shared::kAlignment};
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      shared.filled(stage).init(1);
      shared.emptied(stage).init(kClusterBlocks * kConsumers * 4);
    }
    for (int consumer = 0; consumer < kConsumers; ++consumer) shared.fetched(consumer).init(1);
    Barrier::publish_inits();
  }
  if (threadIdx.x == 32) {
    prefetch_map(job.a);
    prefetch_map(job.b);
    prefetch_map(job.c);
    prefetch_map(job.d);
  }
  sync_cluster();
  wait_for_previous_kernel();
  let_next_kernel_start();

  // The shuffle tells the compiler that a warp agrees on it.
  const int group = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 128), 0);
  if (group == kConsumers) {
    shrink_registers<40>();
    if (threadIdx.x % 128 == 0) produce<kAcrossA, kAcrossB>(job, shared);
    __syncwarp();
    sync_cluster();  // Neither block may leave while the other can still reach its memory.
  } else {
    grow_registers<232>();
    Consumer<kAcrossA, kAcrossB>(job, shared, group).run();
    sync_cluster();
  }
#endif
}

using Kernel = void (*)(Job);

// Muon never transposes both operands.
Kernel kernel_for(const Product& product) {
  if (product.b.transposed) return product.a.transposed ? nullptr : product_kernel<false, false>;
  return product.a.transposed ? product_kernel<true, true> : product_kernel<false, true>;
}

CUtensorMap map_of(const void* data, std::int64_t rows, std::int64_t cols, std::int64_t batch) {
  static auto* const encode =
      driver().get<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto wide = [](std::int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[]{wide(cols), wide(rows), wide(batch)};
  const cuuint64_t pitches[]{wide(2 * cols), wide(2 * cols * rows)};
  const cuuint32_t box[]{kBox, kBox, 1};
  const cuuint32_t dense[]{1, 1, 1};
  CUtensorMap map;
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

CUtensorMap map_of(Product::Operand operand, std::int64_t rows, std::int64_t cols,
                   std::int64_t batch) {
  return operand.transposed ? map_of(operand.data, cols, rows, batch)
                            : map_of(operand.data, rows, cols, batch);
}

// Most of an iteration's products have the same tiles.
std::shared_ptr<const DeviceArray<Tile>> shared_schedule(int device, const Product& product,
                                                         int clusters) {
  using Key = std::tuple<int, std::int64_t, std::int64_t, std::int64_t, std::int64_t, bool, bool>;
  static std::mutex mutex;
  static auto* const known = new std::map<Key, std::weak_ptr<const DeviceArray<Tile>>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(*known, [](const auto& entry) { return entry.second.expired(); });
  auto& entry = (*known)[{device, product.m, product.n, product.k, product.batch, product.symmetric,
                          product.backwards}];
  auto tiles = entry.lock();
  if (!tiles) {
    tiles =
        std::make_shared<DeviceArray<Tile>>(backend(device), schedule(product, clusters), Stream{});
    entry = tiles;
  }
  return tiles;
}

class HopperProduct final : public PlannedProduct {
 public:
  HopperProduct(int device, const Product& product)
      : device_(device), product_(product), kernel_(kernel_for(product)) {
    check(
        cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize, Shared::kBytes),
        "asking for shared memory");
    attributes_[0].id = cudaLaunchAttributeClusterDimension;
    attributes_[0].val.clusterDim = {kClusterBlocks, 1, 1};
    attributes_[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes_[1].val.programmaticStreamSerializationAllowed = 1;
    config_ = {kClusterBlocks, kBlockThreads, Shared::kBytes, nullptr, attributes_, 2};
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel_, &config_), "counting clusters");
    clusters = std::max(clusters, 1);
    config_.gridDim.x = kClusterBlocks * clusters;
    tiles_ = shared_schedule(device, product, clusters);

    const auto boxes = [](std::int64_t size) { return static_cast<int>((size + kBox - 1) / kBox); };
    const auto& [a, b, c, d, m, n, k, batch, alpha, beta, symmetric, backwards] = product;
    job_ = {.a = {},
            .b = {},
            .c = {},
            .d = {},
            .tiles = tiles_->data(),
            .steps = std::max(boxes(k), Epilogue::kSteps),  // Steps past k add zeros.
            .cols = boxes(n),
            .alpha = alpha,
            .beta = beta,
            .symmetric = symmetric,
            .squares = symmetric && a.data == b.data && a.transposed != b.transposed};
    map_matrices();
  }

  void run(Stream stream) override {
    const DeviceScope scope(device_);
    config_.stream = native(stream);
    check(cudaLaunchKernelEx(&config_, kernel_, job_), "launching a product");
  }

  void shift(std::intptr_t bytes) override {
    const DeviceScope scope(device_);
    product_.shift(bytes);
    map_matrices();
  }

 private:
  void map_matrices() {
    const auto& [a, b, c, d, m, n, k, batch, alpha, beta, symmetric, backwards] = product_;
    job_.a = map_of(a, m, k, batch);
    job_.b = map_of(b, k, n, batch);
    job_.c = map_of(beta != 0 ? c : d, m, n, batch);
    job_.d = map_of(d, m, n, batch);
  }

  Job job_{};
  int device_;
  Product product_;
  Kernel kernel_;
  cudaLaunchAttribute attributes_[2]{};
  cudaLaunchConfig_t config_{};
  std::shared_ptr<const DeviceArray<Tile>> tiles_;
};

}  // namespace

std::unique_ptr<PlannedProduct> plan(int device, const Product& product) {
  const DeviceScope scope(device);
  bool present = false;
  check(cudaMemcpyFromSymbol(&present, has_kernel, sizeof present), "looking for a kernel");
  const bool fits = std::max(product.m, product.n) < std::int64_t{INT16_MAX} * kTile &&
                    product.k < INT32_MAX - kBox;
  if (!present || !fits || kernel_for(product) == nullptr) return nullptr;
  return std::make_unique<HopperProduct>(device, product);
}

}  // namespace shardstep::cuda::hopper
